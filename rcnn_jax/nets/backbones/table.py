"""The built-in networks by name, for the command line, ``model.json`` and ``load_weights``."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from rcnn_jax.nets.backbones import alexnet, convnext, dinov2, resnet, vgg
from rcnn_jax.nets.backbones.builtin import BuiltInNetwork


class TableRow(NamedTuple):
    """A built-in network and the source of its pretrained weights."""

    network: BuiltInNetwork
    hub_name: str | None = None
    """The Hugging Face repository that ``load_weights`` reads for the architecture's name."""


ARCHITECTURES = {
    "caffenet": TableRow(alexnet.CaffeNet(), "onnxmodelzoo/caffenet-12"),
    "alexnet": TableRow(alexnet.AlexNet()),
    "vgg16": TableRow(vgg.VGG16(), "timm/vgg16.tv_in1k"),
    "resnet18": TableRow(resnet.ResNet((2, 2, 2, 2)), "timm/resnet18.a1_in1k"),
    "resnet34": TableRow(resnet.ResNet((3, 4, 6, 3)), "timm/resnet34.a1_in1k"),
    "resnet50": TableRow(resnet.ResNet((3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k"),
    "resnet101": TableRow(resnet.ResNet((3, 4, 23, 3), bottleneck=True), "timm/resnet101.a1_in1k"),
    "resnet152": TableRow(resnet.ResNet((3, 8, 36, 3), bottleneck=True), "timm/resnet152.a1_in1k"),
    "dinov2-small": TableRow(dinov2.DINOv2(dinov2.SMALL), "facebook/dinov2-small"),
    "dinov2-base": TableRow(dinov2.DINOv2(dinov2.BASE), "facebook/dinov2-base"),
    "dinov2-large": TableRow(dinov2.DINOv2(dinov2.LARGE), "facebook/dinov2-large"),
    "dinov2-giant": TableRow(dinov2.DINOv2(dinov2.GIANT), "facebook/dinov2-giant"),
    "convnext-tiny": TableRow(convnext.ConvNeXt((3, 3, 9, 3)), "timm/convnext_tiny.fb_in22k"),
}

if TYPE_CHECKING:
    type Architecture = str
else:
    type Architecture = Literal[*ARCHITECTURES]
    """The name of a built-in network."""
