"""``mine_svms`` and ``fit_box_regressors``, on features from a user's function."""

import logging
import time
from collections import UserDict
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from rcnn_jax import InputError, stages
from tests import tiny
from tests.stages.linear_references import assert_regressors_match_ridge, assert_svms_match_full_fit

pytestmark = pytest.mark.usefixtures("quick_compilation")

SVMS = stages.SVMSettings(c=0.05, refit_after=50)


def sample_pixels(image, boxes):
    """Return the colours on a 3 x 3 grid within each box, in float64."""
    fractions = np.array([0.2, 0.5, 0.8])
    x, y = (boxes[:, [i]] + (boxes[:, [i + 2]] - boxes[:, [i]]) * fractions for i in (0, 1))
    return image[y.astype(int)[:, :, None], x.astype(int)[:, None]].reshape(len(boxes), -1) - 128.0


def make_feature_fn(state):
    """The fingerprint of the returned function does not include ``state``, a foreign object."""

    def compute_features(image, boxes):
        state["call_count"] = state.get("call_count", 0) + 1
        if state["call_count"] == state.get("failing_call"):
            raise InterruptedError
        return state.get("transform", np.asarray)(sample_pixels(image, boxes))

    return compute_features


def run_stage(directory, compute_features, stage=stages.mine_svms, data=None, **options):
    settings = [SVMS] if stage is stages.mine_svms else []
    with stages.open_run(directory, devices=jax.devices("cpu")[:1], **options) as run:
        return stage(run, *(data or tiny.get_examples()), compute_features, *settings)


@pytest.fixture(scope="module")
def regions_and_scale():
    (dataset, proposals), regions, norms = tiny.get_examples(), [], []
    for record, boxes in zip(dataset.records, proposals, strict=True):
        norms.extend(np.linalg.norm(sample_pixels(record.load(), boxes), axis=1))
        boxes = np.vstack([record.truth.boxes, boxes])
        regions.append((record.truth, boxes, np.float32(sample_pixels(record.load(), boxes))))
    return regions, float(20 / np.mean(norms))


@pytest.fixture(scope="module")
def svms(tmp_path_factory):
    return run_stage(tmp_path_factory.mktemp("run"), sample_pixels)


def test_mined_svms_are_close_to_fit_on_all_negatives(svms, regions_and_scale):
    assert svms.kernel.shape == (27, 5)
    assert_svms_match_full_fit(svms, *regions_and_scale, SVMS.c)


def test_regressors_match_float64_ridge_regression(tmp_path, regions_and_scale):
    regressors = run_stage(tmp_path, sample_pixels, stages.fit_box_regressors)
    assert_regressors_match_ridge(regressors, *regions_and_scale)


def test_mining_resumes_and_is_reused_until_hidden_weights_change(tmp_path, svms):
    # Two probe calls, and ten images each for the scale and the positives, precede the mining.
    compute_features = make_feature_fn(state := UserDict(failing_call=22 + 5))
    with pytest.raises(InterruptedError):
        run_stage(tmp_path, compute_features, save_every=0)
    assert [path.name for path in tmp_path.glob("stages/mine*/*")] == ["4"]
    for expected_call_count in (2 + 6, 2):
        state["call_count"] = 0
        chex.assert_trees_all_equal(run_stage(tmp_path, compute_features), svms)
        assert state["call_count"] == expected_call_count

    state.update(transform=np.negative, failing_call=None)  # which leaves the scale unchanged
    tiny.assert_close(run_stage(tmp_path, compute_features).kernel, -svms.kernel, 0.05)


def test_code_change_that_the_probe_image_misses_changes_the_key(tmp_path):
    def compute_other_features(image, boxes):
        return sample_pixels(image, boxes) * (1 if image.any() else 2)

    for function in (sample_pixels, compute_other_features):
        run_stage(tmp_path, function, stages.fit_box_regressors)
    assert len([*tmp_path.glob("stages/regress-*")]) == 2


def test_function_may_modify_boxes_and_is_never_called_concurrently(tmp_path, svms):
    active_calls = []

    def compute_features(image, boxes):
        assert not active_calls and boxes.dtype == np.float32
        active_calls.append(True)
        time.sleep(0.002)
        features = sample_pixels(image, boxes)
        boxes[:] = 0
        active_calls.pop()
        return jax.numpy.asarray(np.float32(features))

    chex.assert_trees_all_equal(run_stage(tmp_path, compute_features), svms)


def test_tensor_that_requires_a_gradient_is_detached(tmp_path, svms):
    def compute_tensor(image, boxes):
        tensor = SimpleNamespace(numpy=lambda: sample_pixels(image, boxes))
        tensor.detach = tensor.float = tensor.cpu = lambda: tensor
        return tensor

    chex.assert_trees_all_equal(run_stage(tmp_path, compute_tensor), svms)


@pytest.mark.parametrize("stage", [stages.mine_svms, stages.fit_box_regressors])
def test_function_is_not_called_for_images_without_boxes(tmp_path, stage):
    dataset, proposals = tiny.get_examples()
    no_objects = jax.tree.map(lambda rows: rows[:0], dataset.records[0].truth)
    records = [replace(dataset.records[0], truth=no_objects), *dataset.records[1:3]]
    data = replace(dataset, records=records), [proposals[0], [], proposals[2].tolist()]
    chex.assert_tree_all_finite(run_stage(tmp_path, sample_pixels, stage, data))  # fails for N = 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda features: features[1:],
        lambda features: features[:, 0],
        lambda features: features[:, :0],
        lambda features: features[..., None],
        lambda features: None,
        lambda features: {"fc7": features},
        lambda features: features * np.nan,
        lambda features: features + np.inf,
    ],
    ids=["missing row", "vector", "no columns", "rank 3", "None", "dict", "NaN", "infinity"],
)
def test_invalid_features_raise_before_any_stage(tmp_path, transform):
    with pytest.raises(
        InputError, match=f"compute_features.*{tiny.get_examples()[0].records[0].id}"
    ):
        run_stage(tmp_path, make_feature_fn({"transform": transform}))
    assert not (tmp_path / "stages").exists()


@pytest.mark.parametrize("columns", [slice(1, None), slice(None)], ids=["other width", "NaN"])
def test_invalid_features_of_a_later_image_name_that_image(tmp_path, columns):
    record = tiny.get_examples()[0].records[4]

    def compute_features(image, boxes):
        features = sample_pixels(image, boxes)
        if np.array_equal(image, record.load()):
            features[-1, 0] = np.nan
            return features[:, columns]
        return features

    with pytest.raises(InputError, match=f"compute_features.*{record.id}"):
        run_stage(tmp_path, compute_features)


def test_invalid_arguments_raise(tmp_path):
    dataset, proposals = tiny.get_examples()
    no_objects = jax.tree.map(lambda rows: rows[:0], dataset.records[0].truth)
    empty_dataset = replace(dataset, records=[replace(dataset.records[0], truth=no_objects)])
    for function, data, name in [
        (np.zeros((3, 2)), (dataset, proposals), "compute_features"),
        (sample_pixels, (dataset, proposals[1:]), "proposals"),
        (sample_pixels, (dataset, [*proposals[:9], np.ones((2, 5))]), dataset.records[9].id),
        (sample_pixels, (empty_dataset, proposals[:1]), dataset.name),
    ]:
        with pytest.raises(InputError) as error:
            run_stage(tmp_path, function, data=data)
        assert name in str(error.value)


def test_nondeterministic_function_logs_a_warning(tmp_path, caplog):
    rng = np.random.default_rng(0)
    for transform, expected_count in ((np.asarray, 0), (rng.normal, 1)):
        with pytest.raises(InterruptedError):
            run_stage(tmp_path, make_feature_fn({"transform": transform, "failing_call": 3}))
        assert sum(record.levelno == logging.WARNING for record in caplog.records) == expected_count
