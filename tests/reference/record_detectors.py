"""Records detectors.npz and two .pth files.

In the peers' environment: ``python -m tests.reference.record_detectors``.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from torchvision.models import detection, resnet
from torchvision.models._meta import _COCO_CATEGORIES
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.peers.seeded import as_tensor, seed_weights

REFERENCE_DIRECTORY = Path(__file__).parent
STEM_CHANNELS, CHANNELS, DENSE_WIDTH, CLASS_COUNT = 4, 8, 16, 4
OPTIONS = {
    "min_size": 120,
    "max_size": 256,
    "rpn_pre_nms_top_n_test": 100,
    "rpn_post_nms_top_n_test": 150,
    "box_detections_per_img": 30,
    # These exceed the candidate counts, so that sampling keeps every candidate.
    "rpn_batch_size_per_image": 8192,
    "rpn_post_nms_top_n_train": 40,
    "box_batch_size_per_image": 256,
}
BOXES, LABELS = [[10, 20, 60, 90], [70, 8, 190, 110], [120, 60, 150, 95]], [1, 3, 2]


def make_scene(height, width):
    rng = np.random.default_rng(height)
    image = cv2.resize(rng.integers(0, 256, (9, 13, 3), np.uint8), (width, height))
    for x, y, radius, *colour in rng.integers(0, [width, height, 20, 256, 256, 256], (25, 6)):
        cv2.circle(image, (int(x), int(y)), int(radius), list(map(int, colour)), -1)
    return image


def make_narrow_backbone(block, depths):
    body = resnet.ResNet(block, [1] * 4, norm_layer=FrozenBatchNorm2d)
    body.conv1, body.bn1 = (
        torch.nn.Conv2d(3, STEM_CHANNELS, 7, 2, 3, bias=False),
        FrozenBatchNorm2d(STEM_CHANNELS),
    )
    body.inplanes = STEM_CHANNELS
    for index, depth in enumerate(depths):
        stage = body._make_layer(block, STEM_CHANNELS << index, depth, 2 if index else 1)
        setattr(body, f"layer{index + 1}", stage)
    levels = {f"layer{index + 1}": str(index) for index in range(4)}
    channels = [block.expansion * STEM_CHANNELS << index for index in range(4)]
    return detection.backbone_utils.BackboneWithFPN(body, levels, channels, CHANNELS)


def make_box_heads():
    return {
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 49, DENSE_WIDTH),
        "box_predictor": faster_rcnn.FastRCNNPredictor(DENSE_WIDTH, CLASS_COUNT),
    }


@torch.no_grad()
def record_detections(model, image):
    """Detect in float64, since PyTorch's float32 resizing is imprecise. Masks are not pasted."""
    head_outputs = {}
    hook = model.roi_heads.register_forward_hook(lambda *call: head_outputs.update(call[2][0][0]))
    (detections,) = model.double().eval()([as_tensor(image).double()])
    hook.remove()
    return detections | ({"masks": head_outputs["masks"][:, 0]} if "masks" in head_outputs else {})


def record_losses_and_gradients(model, image):
    model.roi_heads.mask_head = None
    target = {"boxes": torch.tensor(BOXES).float(), "labels": torch.tensor(LABELS)}
    losses = model.float().train()([as_tensor(image)], [target])
    sum(losses.values()).backward()
    names = (
        "backbone.body.layer2.0.conv1.weight",
        "backbone.fpn.layer_blocks.0.0.weight",
        "rpn.head.conv.0.0.weight",
    )
    return losses | target | {name: model.get_parameter(name).grad for name in names}


def main():
    # The first has a frame of 128 x 224 on a canvas of 128 x 256; the second needs no scaling.
    image, unscaled = make_scene(75, 126), make_scene(120, 200)
    faster = detection.FasterRCNN(
        make_narrow_backbone(resnet.Bottleneck, (3, 4, 6, 3)), **make_box_heads(), **OPTIONS
    )
    mask = detection.MaskRCNN(
        make_narrow_backbone(resnet.BasicBlock, (2, 2, 2, 2)),
        mask_head=mask_rcnn.MaskRCNNHeads(CHANNELS, (6, 6), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(6, 6, CLASS_COUNT),
        **make_box_heads(),
        **OPTIONS,
    )
    for model in faster, mask:
        seed_weights(model, image)
    torch.save(mask.state_dict(), REFERENCE_DIRECTORY / "mask_resnet18.pth")
    # As torchvision's training script saves it.
    schedule = torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(faster.parameters()), [8])
    checkpoint = {
        "model": torch.nn.DataParallel(faster).state_dict(),
        "optimizer": schedule.optimizer.state_dict(),
        "lr_scheduler": schedule.state_dict(),
        "args": argparse.Namespace(lr=0.02),
    }
    torch.save(checkpoint, REFERENCE_DIRECTORY / "faster_resnet50.pth")

    records = {
        "faster": record_detections(faster, image),
        "mask": record_detections(mask, image),
        "training": record_losses_and_gradients(mask, unscaled),
    }
    arrays = {
        f"{name}/{key}": tensor.detach()
        .to(torch.float32 if tensor.is_floating_point() else None)
        .numpy()
        for name, record in records.items()
        for key, tensor in record.items()
    }
    inputs = {"image": image, "unscaled": unscaled, "coco": _COCO_CATEGORIES}
    np.savez_compressed(REFERENCE_DIRECTORY / "detectors.npz", **inputs, **arrays)


if __name__ == "__main__":
    main()
