"""Runs an exported model in ONNX Runtime."""

import os
from collections.abc import Mapping

import numpy as np

from rcnn_jax.structs import Detections


class Session:
    """An ONNX Runtime session on one CPU thread, with telemetry off unless it is configured.

    Args:
        serialized: the content of an ONNX file.
        overrides: other values for initializers, by name.
    """

    def __init__(self, serialized: bytes, overrides: Mapping[str, np.ndarray] = {}) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # is read once, at the import
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # The session does not copy these values, so they must live as long as it does.
        self._values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, overrides.values())]
        for name, value in zip(overrides, self._values, strict=True):
            options.add_initializer(name, value)
        self._session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])

    def run(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Compute all outputs, by name."""
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


class OnnxDetector(Session):
    """An exported model, as a callable from a uint8 RGB image to its ``Detections``.

    Args:
        serialized: the content of the ONNX file.
        threshold: the minimum score, instead of the file's.
    """

    def __init__(self, serialized: bytes, threshold: float | None = None) -> None:
        overrides = {} if threshold is None else {"threshold": np.array(threshold, np.float32)}
        super().__init__(serialized, overrides)

    def __call__(self, image: np.ndarray) -> Detections:
        """Detect objects in ``image [H, W, 3]``."""
        fields = self.run(image=image)
        return Detections(**fields, valid=np.ones(len(fields["scores"]), bool))
