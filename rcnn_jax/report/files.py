"""Names and writes visualisations: images with their detections drawn on them."""

import hashlib
import os
from pathlib import Path

import numpy as np
from PIL import Image

from rcnn_jax.data.images import VISUALIZATION_SUFFIX
from rcnn_jax.data.videos import VIDEO_VISUALIZATION_SUFFIX
from rcnn_jax.utils.outputs import MAX_NAME_BYTES, write_atomically


def make_visualization_name(name: str, *, is_video: bool = False) -> str:
    """Return the ``name`` of an image or video with the suffix of its visualisation appended.

    A name that would exceed ``MAX_NAME_BYTES`` is truncated, and a hash of it keeps it unique.
    """
    suffix = VIDEO_VISUALIZATION_SUFFIX if is_video else VISUALIZATION_SUFFIX
    encoded, max_bytes = os.fsencode(name), MAX_NAME_BYTES - len(suffix)
    if len(encoded) > max_bytes:
        digest = hashlib.sha256(encoded).hexdigest()[:16]
        name = f"{encoded[: max_bytes - len(digest) - 1].decode(errors='ignore')}-{digest}"
    return name + suffix


def write_visualization(path: Path, image: np.ndarray) -> None:
    """Write a uint8 RGB ``image [H, W, 3]`` to ``path`` atomically, as a JPEG."""
    with write_atomically(path, "wb") as file:
        # Chroma subsampling would blur the colours of thin lines.
        Image.fromarray(image).save(file, "JPEG", quality=92, subsampling=0)
