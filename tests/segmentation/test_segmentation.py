import json

import numpy as np
import pytest
import scipy.io
from PIL import Image

from experiments import segmentation as experiment
from rcnn_jax.data import open_dataset
from rcnn_jax.data.label_maps import PALETTE, VOID, decode_object_masks, make_label_map_loader
from rcnn_jax.errors import InputError
from rcnn_jax.evaluation.segmentation import compute_class_ious, compute_pixel_confusion
from rcnn_jax.proposals import SearchSettings
from rcnn_jax.proposals.masks import make_partition, read_masks, search_masks
from rcnn_jax.segmentation import FeatureSettings, PasteSettings, region_features
from rcnn_jax.segmentation.pasting import compute_threshold, paste_candidates, select_candidates
from rcnn_jax.training.sharding import make_device_mesh
from tests import tiny


def make_random_masks(seed, count=11):
    return np.random.default_rng(seed).random((count, 6, 7)) < 0.3


def list_masks(regions):
    return np.array([regions.get_mask(index) for index in range(len(regions.members))])


def test_partition_reproduces_masks_overlaps_and_boxes():
    masks, other_masks = make_random_masks(0), make_random_masks(1, 3)
    regions = make_partition(masks)
    np.testing.assert_array_equal(
        list_masks(regions.concatenate(make_partition(other_masks))), [*masks, *other_masks]
    )
    intersections = (masks[:, None] & other_masks).sum(axis=(2, 3))
    expected = intersections / (masks[:, None] | other_masks).sum(axis=(2, 3))
    np.testing.assert_allclose(regions.compute_ious(other_masks), expected, rtol=1e-6)
    corners = [
        [*pixels.min(axis=0)[::-1], *pixels.max(axis=0)[::-1] + 1]
        for pixels in map(np.argwhere, masks)
    ]
    assert regions.compute_boxes().tolist() == corners


def test_searched_masks_are_distinct_and_cover_the_objects():
    record = tiny.get_examples()[0].records[0]
    regions = search_masks(record.load(), SearchSettings(limit=150))
    assert regions.compute_ious(decode_object_masks(record)).max(axis=0).min() > 0.8
    assert np.triu(regions.compute_ious(list_masks(regions)), 1).max() < 0.97
    single_pixel_regions = search_masks(np.zeros((1, 1, 3), np.uint8), SearchSettings())
    assert list_masks(single_pixel_regions).tolist() == [[[True]]]


def test_read_masks_accepts_cpmc_and_mcg_files(tmp_path):
    masks, path = make_random_masks(2, 3), tmp_path / "image.mat"
    scipy.io.savemat(path, {"masks": np.moveaxis(masks, 0, 2), "scores": [0.1, 0.9, 0.5]})
    np.testing.assert_array_equal(list_masks(read_masks(path, (6, 7), 2)), masks[[1, 2]])
    superpixels = np.arange(42).reshape(6, 7) + 1
    labels = np.array([superpixels[mask] for mask in masks], object)
    scipy.io.savemat(path, {"superpixels": superpixels, "labels": labels})
    np.testing.assert_array_equal(list_masks(read_masks(path, (6, 7), None)), masks)
    with pytest.raises(InputError, match=r"image\.mat"):
        read_masks(path, (7, 6), None)
    scipy.io.savemat(path, {"boxes": [1]})
    with pytest.raises(InputError, match=r"image\.mat"):
        read_masks(path, (6, 7), None)


@pytest.mark.parametrize("seed", range(5))
def test_pasting_follows_the_published_rule(seed):
    masks, scores = make_random_masks(seed), np.random.default_rng(seed).uniform(0, 0.34, (11, 2))
    expected = np.zeros((6, 7), int)
    for rank, region in reversed([*enumerate(np.argsort(-scores.max(axis=1))[:3])]):
        if scores[region].max() > 0.28 + 0.02 * rank:
            expected[masks[region]] = scores[region].argmax() + 1
    np.testing.assert_array_equal(
        paste_candidates(
            select_candidates(make_partition(masks), scores, PasteSettings()), 0.28, (6, 7)
        ),
        expected,
    )


def test_threshold_rises_until_mean_region_count_is_met():
    regions = make_partition(np.array([[[1, 1, 0]], [[1, 0, 0]], [[0, 1, 1]]], bool))
    scores = np.array([[0.9], [0.8], [0.455]])
    candidates = select_candidates(regions, scores, PasteSettings())
    assert compute_threshold([candidates], PasteSettings()) == pytest.approx(0.42)


def test_averaging_weights_regions_by_inverse_square_root_of_area():
    regions = make_partition(np.array([[[1, 1, 1, 1, 0]], [[1, 0, 0, 0, 0]]], bool))
    scores = np.array([[0.6, 0], [0, 0.33]])  # the means are 0.2 and 0.22 pixels the shared pixel
    for min_score, expected in ((0.21, [2, 1, 1, 1, 0]), (0.23, [0, 1, 1, 1, 0])):
        candidates = select_candidates(regions, scores, PasteSettings(averaged_above=min_score))
        assert paste_candidates(candidates, 0, (1, 5)).tolist() == [expected]


def test_iou_ignores_void_pixels_and_absent_classes():
    truth, predicted = np.array([0, 0, 1, 1, VOID], np.uint8), np.array([0, 1, 1, 1, 2], np.uint8)
    assert compute_class_ious(compute_pixel_confusion(truth, predicted, 2)) == [1 / 2, 2 / 3, None]


def test_palette_matches_voc():
    assert PALETTE[[0, 1, 2, 15, 20, VOID]].tolist() == [
        [0, 0, 0], [128, 0, 0], [0, 128, 0], [192, 128, 128], [0, 64, 128], [224, 224, 192],
    ]  # fmt: skip


def test_fg_features_equal_box_features_of_mean_filled_image():
    model, record = tiny.get_rcnn_without_heads(), tiny.get_examples()[0].records[0]
    masks, settings = decode_object_masks(record)[:1], FeatureSettings(tiny.SETTINGS.crop)
    compute_features = region_features(
        model.backbone, model.params["backbone"], settings, make_device_mesh()
    )
    regions = make_partition(masks)
    masked_image = np.where(masks[0, ..., None], record.load(), np.uint8(128))
    features = compute_features(record.load(), regions)
    for kind, image in (("full", record.load()), ("fg", masked_image)):
        tiny.assert_close(
            features[kind], model.features(image, regions.compute_boxes(), "fc6"), 0.02
        )
    assert np.abs(features["full"] - features["fg"]).max() > 0.1 * features["full"].max()


def test_voc_label_maps_contain_void_label(real_data):
    dataset = open_dataset(real_data / "VOC2007", "Segmentation/val[:1]")
    record = dataset.records[0]
    labels = make_label_map_loader(real_data / "VOC2007", dataset)(record)
    assert set(np.unique(labels)) == {0, VOID, *(record.truth.labels + 1)}


def test_experiment_learns_and_writes_indexed_pngs(tmp_path, monkeypatch):
    model = tiny.get_rcnn_without_heads()
    monkeypatch.setattr(
        experiment, "load_weights", lambda _: (model.backbone, model.params["backbone"])
    )
    options = "small --data demo --train-split train[:12] --test-split train[:12] --search.limit 40"
    options += " --paste.averaged-above None"
    options += " --search.mode single --features.shared-side 128 --features.grid 4 --svr.c 0.01"
    experiment.main([*options.split(), "--run-dir", str(tmp_path)])
    means = json.loads((tmp_path / "results.json").read_text())["mean_iou"]
    assert means.keys() == {"full", "fg", "full+fg", "best regions"}
    assert means["best regions"] > 0.8 and means["full+fg"] > 0.4
    paths = sorted(tmp_path.glob("Segmentation/comp6_train_cls/*.png"))
    assert len(paths) == 12 and Image.open(paths[0]).mode == "P"
