import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks import caffenet_weights
from benchmarks.accelerator import hlo, synthetic_voc, tables, timeline
from benchmarks.accelerator.comparisons import COMPARISONS, measure_unmatched_fraction
from benchmarks.accelerator.pool import Job, WorkerPool
from benchmarks.accelerator.timed import check_answers
from benchmarks.accelerator.utilization import parse_samples
from rcnn_jax.data import VOC_CLASSES, open_dataset
from rcnn_jax.nets import Backbone, load_weights, plain_operators

HLO = """HloModule example

%fused (p: f32[10]) -> f32[10] {
  %p = f32[10]{0} parameter(0)
  ROOT %negated = f32[10]{0} negate(%p)
}

%body (state: f32[10]) -> f32[10] {
  %state = f32[10]{0} parameter(0)
  ROOT %next = f32[10]{0} fusion(%state), kind=kLoop, calls=%fused
}

%test (tested: f32[10]) -> pred[] {
  %tested = f32[10]{0} parameter(0)
  ROOT %continue = pred[] fusion(%tested), kind=kInput, calls=%fused
}

ENTRY %main (x: bf16[2,5]) -> f32[10] {
  %x = bf16[2,5]{1,0} parameter(0)
  %pair = (f32[10]{0}, u8[3]{0}) custom-call(%x), custom_call_target="convolution"
  %first = f32[10]{0} get-tuple-element(%pair), index=0
  ROOT %loop = f32[10]{0} while(%first), condition=%test, body=%body
}
"""


def make_job(function, *arguments, **options):
    return Job(function, f"tests.benchmarks.worker_jobs:{function}", arguments, **options)


def test_failed_jobs_do_not_affect_other_jobs(tmp_path):
    pool = WorkerPool(tmp_path / "log.txt", time_limit_seconds=120)
    jobs = [
        make_job("raise_error"),
        make_job("crash"),
        make_job("hang", False, timeout_seconds=0.2),
        make_job("add", 2, 3),
    ]
    with ThreadPoolExecutor(len(jobs)) as threads:
        raised, crashed, hung, added = threads.map(pool.run, jobs)
    assert raised["total"] == 1 and raised["error"].startswith("ValueError")
    assert str(-signal.SIGKILL) in crashed["error"]
    assert "error" in hung and hung["wall_seconds"] < 60
    assert added["total"] == 5 and "error" not in added
    assert "Traceback" in (tmp_path / "log.txt").read_text()
    pool.close()
    assert pool.run(jobs[-1]).keys() == {"error"}


def test_job_that_hangs_while_timed_releases_the_machine(tmp_path):
    pool = WorkerPool(tmp_path / "log.txt", time_limit_seconds=120, timing_timeout_seconds=0.1)
    hung = pool.run(make_job("hang", True))
    assert "error" in hung and hung["wall_seconds"] < 60
    assert pool.run(make_job("raise_error"))["total"] == 1


def test_projection_counts_overlapping_fixed_costs_once():
    events = [
        {"kind": "stage", "name": "mining", "time": 100},
        {"kind": "compile", "start": 101, "end": 102},
        {"kind": "compile", "start": 100, "end": 103},
        {"kind": "fixed", "start": 102, "end": 104},
        {"kind": "stage", "name": "test", "time": 110},
        {"kind": "end", "time": 112},
        {"kind": "end", "time": 115},
    ]
    utilization = [(104, 0), (104.0001, 0.5)]
    mining, test = timeline.summarize_stages(events, utilization, {"mining": 10, "test": 2})
    assert mining[1:] == pytest.approx((10, 3, 4, 3, 64, 30), abs=0.02)
    assert test[1:] == pytest.approx((2, 0, 0, 1, 4, 2), abs=0.02)


def test_malformed_utilization_lines_are_skipped():
    text = "2027/01/08 06:00:00.100, 50\n2027/01/08 06:00:00.200, [N/A]\n2027/01/08 06:0"
    assert [fraction for _, fraction in parse_samples(text)] == [0.5]


def test_report_shows_speedup_over_successful_peer_and_lists_failures():
    sides = {
        "ours": {"seconds": 0.001, "answer": np.array([3.0, 0])},
        "eager": {"seconds": 0.004, "reference": np.array([3.0, 4])},
        "compiled": {"error": "timed out"},
    }
    rows = {"nms": check_answers(next(iter(COMPARISONS.values())), sides)}
    host = {"is_static": False, "device": "GPU", "precision": "", "jax": "", "core_count": 1}
    assert "| nms | 1.000 ms | 4.000 ms | failed | **4.00** | 0.8," in tables.format_report(
        host, rows
    )
    assert len(tables.list_failures(rows)) == 2


@pytest.mark.parametrize(
    ("change", "expected"), [({}, 0), ({"labels": 1}, 1), ({"boxes": 5}, 1), ({"masks": 0.5}, 1)]
)
def test_detections_match_by_label_box_and_mask(change, expected):
    reference = {
        "boxes": np.array([[0, 0, 9, 9]]),
        "labels": np.ones(1),
        "masks": np.zeros((1, 2, 2)),
    }
    answer = {name: value + change.get(name, 0) for name, value in reference.items()}
    assert measure_unmatched_fraction(answer, reference) == expected


def test_hlo_costs_include_loops_but_not_fused_instructions():
    assert hlo.count_costs(HLO) == (3, 1, (20 + 43) + (40 + 40) + (40 + 1))
    counted = HLO.replace("body=%body", 'body=%body, backend_config={"known_trip_count":{"n":"2"}}')
    assert hlo.count_costs(counted).loop_count == 0


def test_generated_inputs_open_as_voc_and_caffenet(tmp_path):
    synthetic_voc.write_dataset(tmp_path, 3, 2)
    dataset = open_dataset(tmp_path, "trainval")
    assert (dataset.classes, dataset.protocol) == (VOC_CLASSES, "voc07")
    assert [max(record.load().shape) for record in dataset.records] == [500] * 3
    caffenet_weights.write_onnx(tmp_path / "caffenet.onnx", 1 / 16)
    with plain_operators():  # which compiles no CPU kernel
        assert load_weights(tmp_path / "caffenet.onnx")[0] == Backbone(width=1 / 16)
