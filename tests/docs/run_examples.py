"""Runs the Python examples of some pages with only a plain install's dependencies importable.

Usage: run_examples.py PAGE...  It prints a JSON object of each page's traceback, or null.
"""

import contextlib
import json
import re
import sys
import tomllib
import traceback
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def list_examples(page):
    return re.findall(r"```python\n(.*?)```", Path(page).read_text(encoding="utf-8"), re.S)


def list_plain_distributions():
    """Return the names of the project's dependencies and of theirs, without its extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending, visited = [(line, "") for line in project["dependencies"]], {(project["name"], "")}
    while pending:
        line, extra = pending.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        name = canonicalize_name(requirement.name)
        for required_extra in {"", *requirement.extras}:
            if (name, required_extra) not in visited:
                visited.add((name, required_extra))
                with contextlib.suppress(metadata.PackageNotFoundError):
                    pending += [(text, required_extra) for text in metadata.requires(name) or ()]
    return {name for name, _ in visited}


def hide_other_distributions():
    plain_names = list_plain_distributions()
    for module, names in metadata.packages_distributions().items():
        is_third_party = module not in sys.stdlib_module_names and module.isidentifier()
        if is_third_party and not plain_names & {*map(canonicalize_name, names)}:
            sys.modules.setdefault(module, None)


def run_page(page):
    """Run a page's examples in one namespace, and return the traceback of a failure or None."""
    namespace = {}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            for number, example in enumerate(list_examples(page), start=1):
                exec(compile(example, f"{page}, example {number}", "exec"), namespace)
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    hide_other_distributions()
    from rcnn_jax.model import serialization

    serialization.PACKAGED = Path("my-model")  # The packaged detector's backbone is a download.
    print(json.dumps({page: run_page(page) for page in sys.argv[1:]}))
