"""Every operator gives the same result under JAX transformations, and accepts zero boxes."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from rcnn_jax import ops
from rcnn_jax.ops.platforms import plain_operators
from tests.ops.helpers import make_random_boxes, make_random_truth

pytestmark = pytest.mark.usefixtures("quick_compilation")

OPERATORS = {
    "iou": lambda x: ops.iou(x["boxes"], x["others"]),
    "generalised_iou": lambda x: ops.generalised_iou(x["boxes"], x["others"]),
    "clip_boxes": lambda x: ops.clip_boxes(x["boxes"], x["extent"]),
    "mirror_boxes": lambda x: ops.mirror_boxes(x["boxes"], x["extent"][1]),
    "convert_boxes": lambda x: ops.convert_boxes(x["boxes"], "xywh", "cxcywh"),
    "vote": lambda x: ops.vote(x["boxes"], x["others"], x["scores"][:, 0], iou_threshold=0.2),
    "encode_boxes": lambda x: ops.encode_boxes(x["boxes"], x["others"]),
    "decode_boxes": lambda x: ops.decode_boxes(x["boxes"], x["scores"]),
    "match": lambda x: ops.match(x["boxes"], x["truth"], keep_best=True, valid=x["valid"]),
    "match_by_fit": lambda x: ops.match_by_fit(
        x["boxes"], x["others"], x["truth"], valid=x["valid"]
    ),
    "class_overlaps": lambda x: ops.class_overlaps(x["boxes"], x["truth"], num_classes=3),
    "sample": lambda x: ops.sample(
        jax.random.key(x["seed"]), x["valid"], ~x["valid"], count=6, foreground_fraction=0.5
    ),
    "context_boxes": lambda x: ops.context_boxes(x["boxes"], size=8, context=1, square=True),
    "warp": lambda x: ops.warp(x["image"], x["boxes"], size=8, context=1, extent=x["extent"]),
    "nms": lambda x: ops.nms(
        x["boxes"], x["scores"][:, 0], iou_threshold=0.3, max_outputs=9, valid=x["valid"]
    ),
    "batched_nms": lambda x: ops.batched_nms(
        x["boxes"], x["scores"][:, 0], x["valid"].astype(int), iou_threshold=0.3, max_outputs=9
    ),
    "anchors": lambda x: ops.anchors((2, 3), stride=x["extent"], sizes=(8,)),
    "smooth_l1": lambda x: ops.smooth_l1(x["scores"], beta=0.5),
    "quality_focal": lambda x: ops.quality_focal(x["scores"], x["valid"][:, None] * 0.8),
    "roi_align": lambda x: ops.roi_align(
        x["map"], x["boxes"], output_size=2, spatial_scale=0.25, extent=x["extent"] // 4
    ),
    "pyramid_roi_align": lambda x: ops.pyramid_roi_align(
        [x["map"], x["map"][:3, :3]],
        16 * x["boxes"],
        strides=(8, 16),
        output_size=2,
        sampling_ratio=1,
    ),
    "roi_pool": lambda x: ops.roi_pool(
        x["map"], x["boxes"], output_size=2, spatial_scale=0.25, extent=x["extent"] // 4
    ),
    "spatial_pyramid_pool": lambda x: ops.spatial_pyramid_pool(
        x["map"], x["boxes"], levels=(2,), spatial_scale=0.25
    ),
    "crop_masks": lambda x: ops.crop_masks(
        x["masks"], x["others"], np.arange(len(x["boxes"])), x["boxes"], size=3
    ),
    "paste_masks": lambda x: ops.paste_masks(x["masks"], x["boxes"], (9, 11)),
    "postprocess": lambda x: ops.postprocess(
        x["boxes"], x["scores"], x["valid"], iou_threshold=0.3, candidates=8, max_per_class=6
    ),
}


def make_inputs(seed, count=12):
    rng = np.random.default_rng(seed)
    return {
        "seed": np.int32(seed),
        "boxes": make_random_boxes(rng, count, span=16),
        "others": make_random_boxes(rng, count, span=16),
        "scores": rng.normal(size=(count, 4)).astype(np.float32),
        "valid": rng.random(count) < 0.7,
        "truth": make_random_truth(rng, 5),
        "image": rng.integers(256, size=(24, 24, 3), dtype=np.uint8),
        "map": rng.normal(size=(6, 6, 3)).astype(np.float32),
        "masks": rng.random((count, 4, 4), np.float32),
        "extent": rng.integers(12, 24, size=2),
    }


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def shard_over_two_devices(function):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sharded = PartitionSpec("batch")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=sharded, out_specs=sharded))


@pytest.mark.parametrize("name", OPERATORS)
def test_jit_vmap_pmap_and_shard_map_agree(name):
    operator, devices = OPERATORS[name], jax.devices("cpu")
    examples = [make_inputs(seed) for seed in range(len(devices))]
    expected = stack_trees(map(jax.jit(operator), examples))
    # Each of the two shards has two examples, so this program also tests vmap.
    for batched in (
        shard_over_two_devices(jax.vmap(operator)),
        jax.pmap(operator, devices=devices),
    ):
        result = jax.device_get(batched(stack_trees(examples)))
        chex.assert_trees_all_close(result, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", OPERATORS)
def test_zero_boxes_give_empty_result(name):
    result = jax.jit(OPERATORS[name])(make_inputs(0, count=0))
    if name in ("sample", "nms", "batched_nms", "postprocess"):
        valid = jax.tree.leaves(result)[-1]
        assert valid.size and not np.any(valid)
    elif name != "anchors":
        assert all(len(leaf) == 0 for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("name", ["nms", "roi_pool", "warp"])
def test_accelerator_implementations_run_under_shard_map_and_export(name):
    operator, examples = jax.vmap(OPERATORS[name]), stack_trees([make_inputs(0), make_inputs(1)])
    jax.export.export(jax.jit(operator), platforms=["cpu", "cuda", "tpu"])(examples)
    with plain_operators():
        result = shard_over_two_devices(operator)(examples)
        jax.eval_shape(OPERATORS[name], make_inputs(0, count=0))
    expected = stack_trees([jax.jit(OPERATORS[name])(make_inputs(seed)) for seed in range(2)])
    chex.assert_trees_all_close(jax.device_get(result), expected, rtol=1e-4, atol=1e-3)


def test_contract_covers_every_operator():
    numpy_operators = {"paste_mask_patch"}
    assert set(OPERATORS) == {name for name in ops.__all__ if name.islower()} - numpy_operators
