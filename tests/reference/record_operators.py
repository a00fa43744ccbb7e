"""Records small inputs and the outputs of torchvision's operators on them.

With PyTorch installed, run ``python tests/reference/record_operators.py``.
"""

from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torchvision import ops
from torchvision.models.detection import roi_heads
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

rng = np.random.default_rng(0)
EDGE_CASE_BOXES = [  # for an image 92 wide and 68 high
    [0, 0, 92, 68],
    [-30, -20, 130, 90],
    [-40, -40, -10, -10],
    [100, 10, 140, 30],
    [88, 64, 92, 68],
    [-3, -3, 3, 3],
    [20, 20, 20, 20],
    [30.2, 30.1, 30.4, 30.6],
    [2, 10, 18, 26],  # coordinates halfway between cells
    [-10, -2, 42, 50],
    [0, -80, 224, 144],  # 57 cells, and 7 * (57 / 7) is above 57 in float32
    [-164, -164, 60, 60],
]


def to_float_tensor(array: object) -> torch.Tensor:
    return torch.tensor(np.array(array), dtype=torch.float32)


def make_random_boxes(count: int, span: float, min_side: float, max_side: float) -> torch.Tensor:
    centres = rng.uniform(0, span, (count, 2))
    sides = np.exp(rng.uniform(np.log(min_side), np.log(max_side), (count, 2)))
    return to_float_tensor(np.hstack([centres - sides / 2, centres + sides / 2]))


def make_tied_features(height: int, width: int) -> torch.Tensor:
    """Return a feature map with many ties: one channel like a ReLU's, and one all negative."""
    values = rng.integers(-6, 4, (height, width, 2))
    return to_float_tensor(np.dstack([values[..., 0].clip(0), values[..., 1] - 4]))


def to_nchw(features: torch.Tensor) -> torch.Tensor:
    return features.permute(2, 0, 1)[None]


def record_with_gradients(name: str, pool: object, *maps: torch.Tensor) -> dict:
    """Return the pooled values, and the gradients of their sum weighted by 1, 2, 3, 4, 5, 1..."""
    maps = [level.clone().requires_grad_() for level in maps]
    pooled = pool(*map(to_nchw, maps)).permute(0, 2, 3, 1)
    pooled.backward((torch.arange(pooled.numel()) % 5 + 1.0).reshape(pooled.shape))
    return {name: pooled} | {
        f"{name}_gradient{index}": level.grad for index, level in enumerate(maps)
    }


def record_pooling() -> dict:
    features, boxes = (
        make_tied_features(17, 23),
        torch.cat([to_float_tensor(EDGE_CASE_BOXES), make_random_boxes(12, 80, 2, 90)]),
    )
    cases = {
        "aligned": lambda x: ops.roi_align(x, [boxes], (3, 2), 0.25, 2, True),
        "legacy": lambda x: ops.roi_align(x, [boxes], 2, 0.25, 3, False),
        "pool": lambda x: ops.roi_pool(x, [boxes], (7, 3), 0.25),
        "pool1": lambda x: ops.roi_pool(x, [boxes], 1, 0.25),
        "pool2": lambda x: ops.roi_pool(x, [boxes], 2, 0.25),
    }
    recorded = {"map": features, "boxes": boxes}
    for name, pool in cases.items():
        recorded |= record_with_gradients(name, pool, features)
    return recorded


def record_pyramid() -> dict:
    maps = [make_tied_features(128 // stride, 192 // stride) for stride in (8, 16, 32)]
    boundary_boxes = to_float_tensor(
        [[5, 5, 5 + side, 5 + side] for side in (0, 223.9, 224, 447.9, 448)]
    )
    boxes = torch.cat([boundary_boxes, make_random_boxes(20, 128, 60, 900)])
    pooler = ops.MultiScaleRoIAlign(["0", "1", "2"], 2, 2)

    def pool(*maps: torch.Tensor) -> torch.Tensor:
        return pooler(OrderedDict(zip("012", maps, strict=True)), [boxes], [(128, 192)])

    inputs = {f"pyramid_map{index}": level for index, level in enumerate(maps)}
    return inputs | {"pyramid_boxes": boxes} | record_with_gradients("pyramid", pool, *maps)


def record_anchors() -> dict:
    images = ImageList(torch.zeros(1, 3, 48, 72), [(48, 72)])
    [anchors] = AnchorGenerator(((13, 32),), ((0.5, 1, 2),))(images, [torch.zeros(1, 1, 4, 9)])
    objects = torch.cat(
        [to_float_tensor([[18, 20, 22, 26], [15, 2, 21, 9]]), make_random_boxes(5, 48, 8, 40)]
    )
    matched = Matcher(0.7, 0.3, allow_low_quality_matches=True)(ops.box_iou(objects, anchors))
    return {"anchors": anchors, "objects": objects, "matched": matched}


def record_masks() -> dict:
    boxes = torch.cat(
        [
            to_float_tensor(EDGE_CASE_BOXES) / 4,
            to_float_tensor([[1, 1, 15, 15]]),
            make_random_boxes(6, 20, 1, 30),
        ]
    )
    boxes = boxes[(boxes[:, 2:] > 0).all(1) & (boxes[:, 0] < 23)]  # torchvision fails on the rest
    inputs = to_float_tensor(rng.integers(0, 5, (len(boxes), 7, 7)) / 4)
    pasted = roi_heads.paste_masks_in_image(inputs[:, None], boxes, (17, 23))[:, 0]
    windows = to_float_tensor([[0.3, 1.2, 2.9, 4], [0, 0, 7, 7], [1, 1, 5.5, 6]])
    # torchvision samples at an offset of half a pixel from the boxes.
    cropped = roi_heads.project_masks_on_boxes(inputs, windows - 0.5, torch.tensor([2, 0, 2]), 7)
    names = ("masks", "mask_boxes", "pasted", "windows", "cropped")
    return dict(zip(names, (inputs, boxes, pasted, windows, cropped), strict=True))


def record_detections() -> dict:
    proposals = torch.cat([make_random_boxes(56, 30, 15, 40), make_random_boxes(4, 300, 15, 40)])
    logits, deltas = (
        to_float_tensor(rng.normal(0, 2, (60, 6))),
        to_float_tensor(rng.normal(0, 0.1, (60, 24))),
    )
    coder = BoxCoder((1, 1, 1, 1))
    heads = SimpleNamespace(
        box_coder=coder, score_thresh=0.05, nms_thresh=0.5, detections_per_img=50
    )
    [boxes], [scores], [labels] = roi_heads.RoIHeads.postprocess_detections(
        heads, logits, deltas, [proposals], [(48, 48)]
    )
    return {
        "class_boxes": coder.decode(deltas, [proposals]).clamp(0, 48)[:, 1:],
        "class_scores": logits.softmax(1)[:, 1:],
        "detected_boxes": boxes,
        "detected_scores": scores,
        "detected_labels": labels - 1,
    }


if __name__ == "__main__":
    recorded = (
        record_pooling()
        | record_pyramid()
        | record_anchors()
        | record_masks()
        | record_detections()
    )
    arrays = {name: tensor.detach().numpy() for name, tensor in recorded.items()}
    np.savez_compressed(Path(__file__).with_name("operators.npz"), **arrays)
