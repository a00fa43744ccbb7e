"""The model card, as the hub's client and a Markdown parser read it."""

import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import rcnn_jax
from rcnn_jax import InputError
from rcnn_jax.evaluation import Scores
from rcnn_jax.model.card import write_model_card

STORED_MODEL = Path(__file__).parents[1] / "reference/format1/model"


@pytest.fixture(scope="module")
def model():
    return rcnn_jax.load(STORED_MODEL)


def read_table_rows(card):
    """Return each row's cells, which must be plain text."""
    rows, tokens = [], MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    for previous, token in pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif previous.type == "td_open":
            assert all(child.type == "text" for child in token.children)
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_card_has_classes_metrics_and_backbone_license(model, tmp_path):
    scores = Scores("voc07", {"square": 0.5}, {}, box={"ap": 0.25, "ap50": 0.625, "ap75": None})
    rcnn_jax.save(model, tmp_path / "model", scores=scores, pretrained="vgg16")
    card = ModelCard.load(tmp_path / "model/README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("rcnn-jax", "object-detection")
    assert card.data.base_model == "timm/vgg16.tv_in1k" and "bsd-3-clause" in card.text
    assert card.data.license is None
    assert [result.metric_value for result in card.data.eval_results] == [50, 25, 62.5]
    rows = read_table_rows(card)
    assert ["box AP50", "62.5"] in rows and ["0", "square", "50.0"] in rows


@pytest.mark.parametrize(
    "name",
    ["a|b", "a\\|b\\", "<img src=x>", "![a](b)", "`a` *b* _c_ ~~d~~", "&lt;", "猫 é", "a\n---\nb"],
)
def test_class_names_stay_text(model, tmp_path, name):
    write_model_card(tmp_path, replace(model, classes=(name,)))
    assert ["0", name.replace("\n", " ")] in read_table_rows(ModelCard.load(tmp_path / "README.md"))


@pytest.mark.parametrize(
    "pretrained", ["/home/alice/w.pth", "alice/w.safetensors", "~/alice", "untrained", None]
)
def test_card_has_no_local_path_and_no_license_for_unknown_weights(model, tmp_path, pretrained):
    write_model_card(tmp_path, model, pretrained=pretrained)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model is None and "not recorded" in card.text
    assert "alice" not in card.content and tmp_path.name not in card.content


def test_model_without_a_card_and_an_unedited_card_are_replaced(model, tmp_path, caplog):
    directory = shutil.copytree(STORED_MODEL, tmp_path / "model")
    path = directory / "README.md"
    for threshold in (0.125, 0.375):
        rcnn_jax.save(replace(model, threshold=threshold), directory)
        assert str(threshold) in path.read_text()
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # as Git may check it out
    assert {path.name for path in directory.iterdir()} == {"model.json", "params", "README.md"}
    assert "README" not in caplog.text


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"---\n", b"---\nlicense: mit\n", 1),
        lambda text: text + b"Notes",
        lambda text: "é".encode("utf-16"),
    ],
)
def test_edited_card_is_kept_beside_the_new_one(model, tmp_path, caplog, edit):
    directory = tmp_path / "model"
    path, new_path = directory / "README.md", directory / "README.new.md"
    rcnn_jax.save(model, directory)
    path.write_bytes(edited := edit(path.read_bytes()))
    for threshold in (0.125, 0.375):
        rcnn_jax.save(replace(model, threshold=threshold), directory)
        assert path.read_bytes() == edited and str(threshold) in new_path.read_text()
    assert new_path.name in caplog.text
    new_path.write_bytes(edited)
    with pytest.raises(InputError, match=new_path.name):
        rcnn_jax.save(model, directory)
    assert new_path.read_bytes() == edited


def test_readme_without_a_model_is_not_overwritten(model, tmp_path):
    (tmp_path / "README.md").write_text("A project")
    with pytest.raises(InputError, match=r"README\.md"):
        rcnn_jax.save(model, tmp_path)
