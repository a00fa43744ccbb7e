"""Detection and classification data sets, read from any format into the same records."""

from rcnn_jax.data.formats.annotation_format import AnnotationFormat, ImageAnnotation
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.voc.layout import VOC_CLASSES
from rcnn_jax.data.images import IMAGE_SUFFIXES, MAX_PIXELS, list_images, read_image
from rcnn_jax.data.labelled import MAX_OBJECTS, LabelledObject
from rcnn_jax.data.masks import boxed_masks
from rcnn_jax.data.problems import DataError, Problem
from rcnn_jax.data.records import ClassificationSet, Dataset, Protocol, Record
from rcnn_jax.data.rle import RLE
from rcnn_jax.data.scenes import SCENE_CLASSES, portraits, scenes
from rcnn_jax.data.sources import (
    list_splits,
    open_classification_set,
    open_dataset,
    open_unlabelled,
)

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_OBJECTS",
    "MAX_PIXELS",
    "RLE",
    "SCENE_CLASSES",
    "VOC_CLASSES",
    "AnnotationFormat",
    "ClassificationSet",
    "DataError",
    "DataFormat",
    "Dataset",
    "FormatMatch",
    "ImageAnnotation",
    "LabelledObject",
    "MatchStrength",
    "Problem",
    "Protocol",
    "ReadOptions",
    "Record",
    "SourceFiles",
    "boxed_masks",
    "list_images",
    "list_splits",
    "open_classification_set",
    "open_dataset",
    "open_unlabelled",
    "portraits",
    "read_image",
    "scenes",
]
