import pytest

pytest.importorskip("griffe")

from tools import generate_reference
from tools.public_api import list_undocumented_names, load_public_api

SOURCES = {
    "__init__.py": 'from toy.ops import scale\n__all__ = ["scale"]',
    "ops/__init__.py": 'from toy.ops.scale import LIMIT, scale\n__all__ = ["LIMIT", "scale"]',
    "ops/scale.py": '''
LIMIT = 3

def scale(boxes: list, *, factor: float = 2.0) -> list:
    """Scale ``boxes``.

    Args:
        factor: the multiplier.

    Returns:
        The scaled boxes: one per input.

    Raises:
        ValueError: if negative.
    """

def unexported(): ...
''',
    "structs.py": '''
from toy.ops import scale

class Box:
    """A box."""

    corners: list  # [4]
    label: int = 0
    """The class index."""

    @property
    def area(self) -> float:
        """In pixels."""

    def flip(self): ...

    def _check(self): ...
''',
}


@pytest.fixture
def toy_directory(tmp_path):
    for name, source in SOURCES.items():
        path = tmp_path / "toy" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    return tmp_path / "toy"


@pytest.fixture(scope="module")
def public_api():
    return load_public_api(generate_reference.PACKAGE_DIRECTORY, generate_reference.PUBLIC_MODULES)


def test_committed_pages_are_current(public_api):
    expected = generate_reference.render_pages(public_api)
    paths = generate_reference.OUTPUT_DIRECTORY.glob("*.md")
    actual = {path.name: path.read_text(encoding="utf-8") for path in paths}
    stale = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    assert not stale, "run `make reference`"


def test_every_public_name_has_a_docstring(public_api):
    assert list_undocumented_names(public_api) == []


def test_missing_docstrings_are_listed(toy_directory):
    api = load_public_api(toy_directory, ["structs"])
    assert list_undocumented_names(api) == ["toy.ops.scale.LIMIT", "toy.structs.Box.flip"]


def test_unmatched_module_pattern_raises(toy_directory):
    with pytest.raises(LookupError, match="renamed"):
        load_public_api(toy_directory, ["renamed"])


def test_pages_have_signatures_sections_fields_and_links(toy_directory):
    pages = generate_reference.render_pages(load_public_api(toy_directory, ["structs"]))
    assert pages.keys() == {"README.md", "toy.md", "ops.md"}
    for expected in (
        "scale(boxes: list, *, factor: float = 2.0) -> list",
        "- `factor`: the multiplier.",
        "The scaled boxes: one per input.",
        "- `ValueError`: if negative.",
    ):
        assert expected in pages["ops.md"]
    for expected in (
        "[`scale`](ops.md#toy.ops.scale)",
        "- `corners: list`: [4]",
        "- `label: int = 0`: The class index.",
        "property area: float",
    ):
        assert expected in pages["toy.md"]
    assert not any(name in "".join(pages.values()) for name in ("unexported", "_check"))
