"""Formats the accelerator benchmark's results as Markdown."""

from collections.abc import Sequence

from benchmarks.accelerator.pool import Fields

STATIC_NOTE = "STATIC COSTS, NOT GPU TIMINGS: JAX found no accelerator."


def format_report(host: Fields, rows: dict[str, Fields]) -> str:
    """Return one table for each kind of row, followed by the failures."""
    sections = [STATIC_NOTE] if host["is_static"] else []
    sections.append(
        f"{host['device']}, {host['precision']}, JAX {host['jax']}, {host['core_count']} cores"
    )
    for key, format_section in {
        "stages": _format_stages,
        "sides": _format_comparisons,
        "kernel_count": _format_programs,
        "thread_seconds": _format_host_costs,
    }.items():
        if selected := {name: row for name, row in rows.items() if key in row}:
            sections.append(format_section(selected))
    if failures := list_failures(rows):
        sections.append("\n".join(f"- FAILED: {failure}" for failure in failures))
    return "\n\n".join(sections) + "\n"


def list_failures(rows: dict[str, Fields]) -> list[str]:
    """Return a message for each row or side that has an ``error``."""
    jobs = dict(rows)
    for name, row in rows.items():
        jobs |= {f"{name} ({side})": fields for side, fields in row.get("sides", {}).items()}
    return [f"{name}: {fields['error']}" for name, fields in jobs.items() if "error" in fields]


def _format_stages(rows: dict[str, Fields]) -> str:
    (row,) = rows.values()
    stages = row["stages"]
    total: Fields = {
        key: sum(stage[key] or 0 for stage in stages) for key in stages[0] if key != "name"
    }
    total["name"] = "**total, incomplete**" if "error" in row else "**total**"

    def format_utilization(stage: Fields, prefix: str) -> str:
        if stages[0]["busy_seconds"] is None or not stage["seconds"]:
            return ""
        return f"{stage[f'{prefix}busy_seconds'] / stage[f'{prefix}seconds']:.0%}"

    table = _format_table(
        [
            "Stage",
            "Seconds",
            "Compilation",
            "Other fixed",
            "GPU busy",
            "All of VOC 2007, s",
            "GPU busy",
        ],
        [
            [
                stage["name"],
                f"{stage['seconds']:.1f}",
                f"{stage['compile_seconds']:.1f}",
                f"{stage['fixed_seconds'] - stage['compile_seconds']:.1f}",
                format_utilization(stage, ""),
                f"{stage['projected_seconds']:.0f}",
                format_utilization(stage, "projected_"),
            ]
            for stage in [*stages, total]
        ],
    )
    if "error" in row:
        return table
    scores = ", ".join(f"{name} {100 * value:.1f}" for name, value in row["map"].items())
    return (
        f"{table}\n\nProjected to all of VOC 2007: {total['projected_seconds'] / 60:.1f} minutes. "
        f"{row['proposals_per_image']:,.0f} proposals per image. mAP on generated data: {scores}."
    )


def _format_comparisons(rows: dict[str, Fields]) -> str:
    def format_row(name: str, sides: dict[str, Fields]) -> list[str]:
        columns = [sides.get(side, {}) for side in ("ours", "eager", "compiled")]
        library_seconds, *peer_seconds = seconds = [column.get("seconds") for column in columns]
        fastest_peer = min(filter(None, peer_seconds), default=None)
        answer_errors = [column.get("answer_error") for column in columns]
        return [
            name,
            *(
                f"{1000 * duration:,.3f} ms" if duration else "failed" * ("error" in column)
                for duration, column in zip(seconds, columns, strict=True)
            ),
            f"**{fastest_peer / library_seconds:.2f}**" if library_seconds and fastest_peer else "",
            ", ".join("-" if error is None else f"{error:.2g}" for error in answer_errors),
        ]

    return _format_table(
        ["Benchmark", "rcnn-jax", "PyTorch eager", "Compiled", "Speed-up", "Errors from float32"],
        [format_row(name, row["sides"]) for name, row in rows.items()],
    )


def _format_programs(rows: dict[str, Fields]) -> str:
    return _format_table(
        ["Program compiled for an H100 (static)", "Kernels", "Data-dependent loops", "GB moved"],
        [
            [name, f"{row['kernel_count']:,}", f"{row['loop_count']}", f"{row['bytes'] / 1e9:.2f}"]
            for name, row in rows.items()
        ],
    )


def _format_host_costs(rows: dict[str, Fields]) -> str:
    return _format_table(
        [
            "Host cost per image (static)",
            "Stage's thread, ms",
            "All Python threads, ms",
            "To the host, MB",
            "To the device, MB",
            "Waits",
        ],
        [
            [
                name,
                f"{1000 * row['thread_seconds']:.1f}",
                f"{1000 * row['python_seconds']:.1f}",
                f"{row['device_to_host_bytes'] / 1e6:.3f}",
                f"{row['host_to_device_bytes'] / 1e6:.3f}",
                f"{row['wait_count']:.1f}",
            ]
            for name, row in rows.items()
        ],
    )


def _format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
