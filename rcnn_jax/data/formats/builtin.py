"""The table of built-in data formats."""

from rcnn_jax.data.formats.base import DataFormat
from rcnn_jax.data.formats.coco.format import CocoFormat
from rcnn_jax.data.formats.cvat import CvatFormat
from rcnn_jax.data.formats.demo import DemoFormat
from rcnn_jax.data.formats.hugging_face import HuggingFaceFormat
from rcnn_jax.data.formats.ilsvrc import IlsvrcFormat
from rcnn_jax.data.formats.instance_masks import InstanceMaskFormat
from rcnn_jax.data.formats.kitti import KittiFormat
from rcnn_jax.data.formats.labelme import LabelMeFormat
from rcnn_jax.data.formats.tensorflow_csv import TensorFlowCsvFormat
from rcnn_jax.data.formats.tfds.format import TfdsFormat
from rcnn_jax.data.formats.via import ViaFormat
from rcnn_jax.data.formats.voc.format import VocFormat
from rcnn_jax.data.formats.yolo.format import YoloFormat

BUILTIN_FORMATS: tuple[DataFormat, ...] = (
    IlsvrcFormat(),
    VocFormat(),
    CocoFormat(),
    YoloFormat(),
    LabelMeFormat(),
    CvatFormat(),
    ViaFormat(),
    TensorFlowCsvFormat(),
    KittiFormat(),
    HuggingFaceFormat(),
    InstanceMaskFormat(),
    TfdsFormat(),
    DemoFormat(),
)
"""In order of precedence among matches of equal strength."""


def get_builtin_format(name: str) -> DataFormat:
    """Return the format with ``name``, such as ``"coco"``. Raise ``KeyError`` if there is none."""
    return {data_format.name: data_format for data_format in BUILTIN_FORMATS}[name]
