"""Parsing and validation of the experiments' settings."""

import pytest

from experiments import voc07
from experiments.launch import parse_settings
from experiments.voc07_presets import PAPER_AP, PRESETS


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ("--data nowhere", "nowhere"),
        ("demo --weights missing.onnx", "missing.onnx"),
        ("demo --detector.svm-layer fc9", "fc9"),
        ("demo --finetune.frozen conv9", "conv9"),
        ("--weights a.onnx --pretrain-data demo", "--pretrain-data"),
    ],
)
def test_invalid_settings_fail_before_any_stage(tmp_path, options, expected_name):
    options += " --train-split train[:2] --test-split test[:1]"
    with pytest.raises(SystemExit, match=f"error: .*{expected_name}"):
        voc07.main([*options.split(), "--run-dir", str(tmp_path)])
    assert not (tmp_path / "stages").exists()


@pytest.mark.parametrize("option", ["--regression.penalty", "--svm.c", "--scaling.images"])
def test_out_of_range_setting_is_rejected_by_parser(option, capsys):
    parse_settings(PRESETS["demo"], [option, "1"])
    with pytest.raises(SystemExit, match="2"):
        parse_settings(PRESETS["demo"], [option, "0"])
    assert option.rpartition(".")[2] in capsys.readouterr().err.split()


def test_explicit_weight_source_overrides_preset_source():
    assert parse_settings(PRESETS["paper"], ["--pretrain-data", "demo"]).weights is None
    assert parse_settings(PRESETS["demo"], ["--weights", "custom.onnx"]).pretrain_data is None


def test_paper_per_class_ap_averages_to_published_map():
    means = [sum(column.values()) / 20 for column in PAPER_AP.values()]
    assert means == pytest.approx([0.542, 0.585], abs=6e-4)
