import jax
import numpy as np

from rcnn_jax.ops import crop_masks, paste_mask_patch, paste_masks

jit_crop_masks = jax.jit(crop_masks, static_argnames="size")
jit_paste_masks = jax.jit(paste_masks, static_argnames="shape")


def test_pasting_matches_torchvision(recorded):
    pasted = jit_paste_masks(recorded.masks, recorded.mask_boxes, (17, 23))
    np.testing.assert_allclose(pasted, recorded.pasted, atol=1e-5)


def test_patch_matches_its_region_of_pasted_image(recorded):
    for mask, box, expected in zip(
        recorded.masks, recorded.mask_boxes, recorded.pasted, strict=True
    ):
        top, left, patch = paste_mask_patch(mask, box, expected.shape)
        image = np.zeros_like(expected)
        image[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        assert patch.dtype == np.float32
        np.testing.assert_allclose(image, expected, atol=1e-5)


def test_boxes_outside_the_image_paste_nothing():
    boxes = np.float32([[-9, -9, -4, -4], [20, 1, 30, 5], [np.nan] * 4])
    assert not jit_paste_masks(np.ones((3, 4, 4)), boxes, (8, 8)).any()
    assert all(paste_mask_patch(np.ones((4, 4)), box, (8, 8))[2].size == 0 for box in boxes)


def test_upsampled_targets_match_torchvision_at_any_object_position(recorded):
    scale, shift = np.float32([3, 5, 3, 5]), np.float32([40, 7, 40, 7])
    objects = np.tile([0, 0, 7, 7], (len(recorded.masks), 1)) * scale + shift
    targets = jit_crop_masks(
        recorded.masks, objects, np.array([2, 0, 2]), recorded.windows * scale + shift, size=7
    )
    np.testing.assert_allclose(targets, recorded.cropped, atol=1e-5)


def test_downsampled_targets_are_means_and_zero_outside_the_object():
    mask = np.random.default_rng(0).random((12, 12), np.float32)
    boxes = np.float32([[-4, -3, 16, 17], [30, 30, 40, 40], [np.nan] * 4])
    targets = jit_crop_masks(
        mask[None], np.float32([[0, 0, 12, 12]]), np.zeros(3, int), boxes, size=5
    )
    expected = np.pad(mask, ((3, 5), (4, 4))).reshape(5, 4, 5, 4).mean(axis=(1, 3))
    assert not targets[1:].any()
    np.testing.assert_allclose(targets[0], expected, atol=1e-6)


def test_zero_area_boxes_give_targets_from_0_to_1():
    boxes = np.float32([[0, 0, 0, 0], [0, 0, 5, 5]])
    targets = jit_crop_masks(
        np.ones((2, 4, 4)), boxes, np.array([0, 0, 1, 1]), np.tile(boxes, (2, 1)), size=3
    )
    assert np.all((targets >= 0) & (targets <= 1))
