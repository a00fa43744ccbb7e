"""Records networks.npz and two .pth files. Run it as a script in the peers' environment."""

import json
import os
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from network_inputs import make_crops, normalize_channels_first, tensor, zoo_caffenet

REFERENCE_DIRECTORY = Path(__file__).parent


def make_input(crop_size):
    return torch.tensor(normalize_channels_first(make_crops(crop_size)))


def flatten_channels_last(maps):
    return np.asarray(maps).transpose(0, 2, 3, 1).reshape(len(maps), -1)


def make_narrow_model(name, divisor):
    """Build torchvision's model with fewer channels and seeded weights."""
    with torch.device("meta"):
        model = torchvision.models.get_model(name).eval()
    for key, value in model.state_dict().items():
        shape = [side // divisor if side >= 64 else side for side in value.shape]
        module_name, field = key.rsplit(".", 1)
        weight = torch.tensor(tensor(key, shape)).to(value.dtype)
        is_parameter = field in ("weight", "bias")
        setattr(
            model.get_submodule(module_name),
            field,
            torch.nn.Parameter(weight) if is_parameter else weight,
        )
    return model


def record_outputs(model, size, **layers):
    outputs = {}
    for name, module in layers.items():
        model.get_submodule(module).register_forward_hook(
            lambda _module, _input, output, name=name: outputs.update({name: output.clone()})
        )
    model(make_input(size))
    if "pooled" in outputs:
        outputs["pool5"] = torch.nn.functional.adaptive_avg_pool2d(outputs["pool5"], 2)
    return {
        name: flatten_channels_last(value) if value.ndim == 4 else value.numpy()
        for name, value in outputs.items()
    }


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # record_resnets.py imports this module, and does not need it

    torch.set_grad_enabled(False)
    records = {}
    residual = {"pool5": "layer4", "pooled": "avgpool"}
    for name, divisor, size, layers in [
        ("alexnet", 16, 227, {"pool5": "features", "fc6": "classifier.2", "fc7": "classifier.5"}),
        ("vgg16", 16, 224, {"pool5": "features", "fc6": "classifier.1", "fc7": "classifier.4"}),
        ("resnet18", 32, 96, residual),
        ("resnet50", 16, 64, residual),
    ]:
        model = make_narrow_model(name, divisor)
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        records[name] = record_outputs(model, size, **layers) | {
            "shapes": json.dumps(shapes).encode()
        }
        if name == "resnet18":
            torch.save(model.state_dict(), REFERENCE_DIRECTORY / "resnet18_zip.pth")
            legacy = {"_use_new_zipfile_serialization": False}
            torch.save(model.state_dict(), REFERENCE_DIRECTORY / "resnet18_legacy.pth", **legacy)

    session = onnxruntime.InferenceSession(zoo_caffenet().SerializeToString())
    bgr = (make_crops(227)[..., ::-1] - [104.007, 116.669, 122.679]).astype(np.float32)
    pool5, fc6, fc7 = session.run(None, {"data_0": bgr.transpose(0, 3, 1, 2)})
    records["caffenet"] = {"pool5": flatten_channels_last(pool5), "fc6": fc6, "fc7": fc7}

    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k", "vgg16.tv_in1k"):
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        records[name] = {"last": model(make_input(224)).numpy()}
    arrays = {
        f"{name}/{key}": value for name, record in records.items() for key, value in record.items()
    }
    np.savez_compressed(REFERENCE_DIRECTORY / "networks.npz", **arrays)


if __name__ == "__main__":
    main()
