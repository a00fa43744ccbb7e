import io

from rich.console import Console

from rcnn_jax.report import ap_table


def test_ap_table_shows_percentages_and_means_and_escapes_markup():
    columns = {"[b]svm": {"[/red]": 0.5, ":cat:": None, "dog": 0.25}, "paper": {"dog": None}}
    output = io.StringIO()
    Console(file=output, width=80, force_terminal=False).print(ap_table(columns, title="[/i]AP"))
    rows = [line.split() for line in output.getvalue().splitlines() if line.strip(" ─")]
    assert rows == [
        ["[/i]AP"],
        ["class", "[b]svm", "paper"],
        ["[/red]", "50.0", "-"],
        [":cat:", "-", "-"],
        ["dog", "25.0", "-"],
        ["mean", "37.5", "-"],
    ]
