"""Records convnext.npz from timm. Run it as a script in the peers' environment."""

import json
from pathlib import Path

import numpy as np
import timm
import torch
from network_inputs import make_crops, normalize_channels_first, tensor


def record_outputs(model, name, crop_size):
    """Record each stage's last row, channels last, and the features that the classifier reads."""
    images = torch.tensor(normalize_channels_first(make_crops(crop_size)))
    last_map, maps = model.eval().forward_intermediates(images)
    arrays = {f"{name}/stage{index}": level[0, :, -1].T.numpy() for index, level in enumerate(maps)}
    return arrays | {f"{name}/pooled": model.forward_head(last_map, pre_logits=True).numpy()}


def main():
    torch.set_grad_enabled(False)
    narrow = timm.create_model("convnext_tiny", dims=(6, 12, 24, 48), num_classes=3)
    shapes = {key: list(value.shape) for key, value in narrow.state_dict().items()}
    narrow.load_state_dict({key: torch.tensor(tensor(key, shapes[key])) for key in shapes})
    pretrained = timm.create_model("convnext_tiny.fb_in22k", pretrained=True)
    arrays = record_outputs(narrow, "narrow", 99) | record_outputs(pretrained, "pretrained", 224)
    path = Path(__file__).with_name("convnext.npz")
    np.savez_compressed(path, shapes=json.dumps(shapes).encode(), **arrays)


if __name__ == "__main__":
    main()
