"""Tables of metrics for the terminal, built with rich."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from rich import box
from rich.table import Table
from rich.text import Text

type Columns = Mapping[str, Mapping[str, float | None]]
"""A table's values in [0, 1], as ``{column heading: {row name: value}}``."""


def ap_table(columns: Columns, *, title: str) -> Table:
    """Build a table of APs in percent, with one row per class and a final row of means.

    Args:
        columns: ``{heading: {class name: AP}}``, such as ``{"AP": scores.ap}``. A missing or None
            AP is shown as a dash and excluded from its column's mean.
        title: The text above the table.

    Returns:
        A table to pass to ``rich.print``.
    """
    rows = dict.fromkeys(name for column in columns.values() for name in column)
    table = make_fraction_table(columns, title=title, rows=rows)
    table.show_footer, table.columns[0].header, table.columns[0].footer = True, "class", "mean"
    for table_column, column in zip(table.columns[1:], columns.values(), strict=True):
        defined_aps = [ap for ap in column.values() if ap is not None]
        table_column.footer = format_percent(fmean(defined_aps) if defined_aps else None)
    return table


def make_fraction_table(columns: Columns, *, title: str, rows: Iterable[str] = ()) -> Table:
    """Build a table of ``columns`` in percent. ``rows`` defaults to the first column's keys."""
    # Names are wrapped in Text, because rich would parse a string such as "[red]" as markup.
    table = Table(title=Text(title, style="bold"), box=box.SIMPLE)
    table.add_column(overflow="fold")
    for heading in columns:
        table.add_column(Text(heading), justify="right")
    for name in rows or next(iter(columns.values()), ()):
        table.add_row(
            Text(name), *(format_percent(column.get(name)) for column in columns.values())
        )
    return table


def format_percent(fraction: float | None) -> str:
    """Format ``fraction`` as a percentage with one decimal, or None as a dash."""
    return "-" if fraction is None else f"{100 * fraction:.1f}"
