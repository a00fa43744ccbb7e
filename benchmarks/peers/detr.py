"""DETR with its COCO weights, as transformers runs it."""

from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import AutoImageProcessor, DetrForObjectDetection

WEIGHTS = "facebook/detr-resnet-50"
IMAGE_SIZE = {"shortest_edge": 480, "longest_edge": 800}


@cache
def load_detector() -> tuple[Any, Any]:
    """Return the image processor and the network."""
    processor = AutoImageProcessor.from_pretrained(WEIGHTS, size=IMAGE_SIZE)
    return processor, DetrForObjectDetection.from_pretrained(WEIGHTS).eval()


@torch.inference_mode()
def detect_objects(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the box, the score and the class name of each of the 100 queries."""
    processor, network = load_detector()
    outputs = network(**processor(images=image, return_tensors="pt"))
    (result,) = processor.post_process_object_detection(outputs, 0, [image.shape[:2]])
    names = [network.config.id2label[label] for label in result["labels"].tolist()]
    return result["boxes"].numpy(), result["scores"].numpy(), names
