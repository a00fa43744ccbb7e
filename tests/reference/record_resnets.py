"""Records resnets.npz from torchvision and timm. Run it as a script in the peers' environment."""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from network_inputs import make_crops, normalize_channels_first
from record_networks import make_narrow_model

CHANNEL_DIVISOR = 16


def compute_pooled(model, crop_size):
    model.fc = torch.nn.Identity()
    return model.eval()(torch.tensor(normalize_channels_first(make_crops(crop_size)))).numpy()


def main():
    torch.set_grad_enabled(False)
    arrays = {}
    for name in ("resnet34", "resnet101", "resnet152"):
        model = make_narrow_model(name, CHANNEL_DIVISOR)
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        with torch.device("meta"):
            assert timm.create_model(name).state_dict().keys() == shapes.keys()
        arrays[f"{name}/shapes"] = json.dumps(shapes).encode()
        arrays[f"{name}/pooled"] = compute_pooled(model, 64)
    pretrained = timm.create_model("resnet34.a1_in1k", pretrained=True)
    arrays["pretrained/pooled"] = compute_pooled(pretrained, 224)
    np.savez_compressed(Path(__file__).with_name("resnets.npz"), **arrays)


if __name__ == "__main__":
    main()
