"""torchvision's Faster R-CNN with a recipe's settings, on a given sequence of batches."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models import detection, resnet18
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from benchmarks.peers.seeded import as_tensor

SAVE_INTERVAL_SECONDS = 60


def build_model(
    settings: dict[str, Any], class_count: int, weights: dict[str, np.ndarray]
) -> torch.nn.Module:
    """Build the model on ResNet-18. ``settings`` is ``FasterSettings`` under its stored names."""
    network, rpn, sampling = settings["network"], settings["rpn"], settings["sampling"]
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    stages = range(int(math.log2(network["pyramid"])) - 1, 5)
    levels = {f"layer{stage}": str(index) for index, stage in enumerate(stages)}
    widths, channels = [32 << stage for stage in stages], network["channels"]
    sizes = np.reshape(rpn["sizes"], (len(levels) + 1, -1)).tolist()
    grid, width = network["grid"] or 7, network["dense_width"]
    return detection.FasterRCNN(
        detection.backbone_utils.BackboneWithFPN(body, levels, widths, channels),
        min_size=settings["image"]["short_sides"][-1],
        max_size=settings["image"]["long_side"],
        rpn_anchor_generator=detection.rpn.AnchorGenerator(sizes, [rpn["ratios"]] * len(sizes)),
        rpn_pre_nms_top_n_train=rpn["train_counts"][0],
        rpn_post_nms_top_n_train=rpn["train_counts"][1],
        rpn_pre_nms_top_n_test=rpn["test_counts"][0],
        rpn_post_nms_top_n_test=rpn["test_counts"][1],
        rpn_nms_thresh=rpn["nms_threshold"],
        rpn_fg_iou_thresh=rpn["sampling"]["foreground_iou"],
        rpn_bg_iou_thresh=rpn["sampling"]["background_iou"][1],
        rpn_batch_size_per_image=rpn["sampling"]["count"],
        rpn_positive_fraction=rpn["sampling"]["foreground_fraction"],
        box_roi_pool=MultiScaleRoIAlign(list(levels.values()), grid, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(channels * grid**2, width),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(width, class_count + 1),
        box_score_thresh=settings["min_score"],
        box_nms_thresh=settings["nms_threshold"],
        box_detections_per_img=settings["max_detections"],
        box_fg_iou_thresh=sampling["foreground_iou"],
        box_bg_iou_thresh=sampling["background_iou"][1],
        box_batch_size_per_image=sampling["count"],
        box_positive_fraction=sampling["foreground_fraction"],
        bbox_reg_weights=[1 / std for std in settings["box_spread"]],
    )


class Trainer:
    """The model and its optimiser, for the result of ``benchmarks.twin.make_training_inputs``."""

    def __init__(self, inputs: dict[str, Any], device: str) -> None:
        self.inputs, self.device = inputs, device
        training = inputs["training"]
        torch.manual_seed(training["seed"])
        self.model = build_model(inputs["detector"], inputs["class_count"], inputs["weights"])
        self.model.to(device, memory_format=torch.channels_last)
        for name, module in self.model.backbone.body.items():
            name = "stem" if name == "conv1" else name
            module.requires_grad_({name, "all"}.isdisjoint(training["frozen"]))
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for name, tensor in self.model.named_parameters():
            multiplier = 1 if name.startswith("backbone.body") else training["head_rate"]
            if tensor.requires_grad:
                decay = training["weight_decay"] if tensor.ndim > 1 else 0
                groups.setdefault((multiplier, decay), []).append(tensor)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": params, "lr_multiplier": multiplier, "weight_decay": decay}
                for (multiplier, decay), params in groups.items()
            ],
            betas=(training["momentum"], 0.999),
            fused=True,
        )

    def train(self, checkpoint_path: Path) -> None:
        """Run the remaining steps, resuming from ``checkpoint_path`` if it exists."""
        components, first_step = {"model": self.model, "optimizer": self.optimizer}, 0
        if checkpoint_path.exists():
            checkpoint = torch.load(checkpoint_path, self.device)
            for name, component in components.items():
                component.load_state_dict(checkpoint[name])
            first_step = checkpoint["done"]
        steps, losses, last_save = len(self.inputs["image_indices"]), [], time.monotonic()
        for step in range(first_step, steps):
            torch.manual_seed(step)
            losses.append(self._train_step(step))
            if time.monotonic() - last_save > SAVE_INTERVAL_SECONDS or step + 1 == steps:
                state = {name: component.state_dict() for name, component in components.items()}
                temporary_path = checkpoint_path.with_suffix(".part")
                torch.save(state | {"done": step + 1}, temporary_path)
                temporary_path.replace(checkpoint_path)
                print(f"step {step + 1} of {steps}: loss {np.mean(losses[-50:]):.3f}", flush=True)
                last_save = time.monotonic()

    @torch.inference_mode()
    def detect(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Return torchvision's output for ``image`` as NumPy arrays."""
        (output,) = self.model.eval()([as_tensor(image, self.device)])
        return {name: tensor.cpu().numpy() for name, tensor in output.items()}

    def _load_example(self, index: int, flip: bool) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image, boxes, labels = self.inputs["examples"][str(index)]
        if flip:
            image, boxes = image[:, ::-1].copy(), boxes.copy()
            boxes[:, [0, 2]] = image.shape[1] - boxes[:, [2, 0]]
        target = {"boxes": boxes, "labels": labels.astype(int) + 1}
        tensors = {name: torch.from_numpy(array).to(self.device) for name, array in target.items()}
        return as_tensor(image, self.device), tensors

    def _train_step(self, step: int) -> float:
        indices, flips = self.inputs["image_indices"][step], self.inputs["flips"][step]
        images, targets = zip(*map(self._load_example, indices, flips), strict=True)
        self.model.train().transform.min_size = (int(self.inputs["short_sides"][step]),)
        for group in self.optimizer.param_groups:
            group["lr"] = float(self.inputs["learning_rates"][step]) * group["lr_multiplier"]
        loss: Any = sum(self.model(list(images), list(targets)).values())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def train_and_detect(
    inputs: dict[str, Any], test_images: list[np.ndarray], checkpoint_path: Path
) -> list[dict[str, np.ndarray]]:
    """Train or resume the model, and return its detections in each of ``test_images``."""
    torch.backends.cuda.matmul.allow_tf32 = True
    trainer = Trainer(inputs, "cuda" if torch.cuda.is_available() else "cpu")
    test_short_side = trainer.model.transform.min_size
    trainer.train(checkpoint_path)
    trainer.model.transform.min_size = test_short_side
    return [trainer.detect(image) for image in test_images]
