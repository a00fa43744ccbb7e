"""Records transformers.npz. Run it as a script in the peers' environment."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from network_inputs import DINOV2_IMAGE_SHAPES, make_image, normalize_channels_first, tensor
from safetensors.numpy import load_file, save_file
from transformers import Dinov2Config, Dinov2Model

NARROW_CONFIGS = {
    "dinov2-small": {"hidden_size": 24, "num_hidden_layers": 12, "num_attention_heads": 6},
    "dinov2-large": {"hidden_size": 32, "num_hidden_layers": 24, "num_attention_heads": 16},
    "dinov2-giant": {
        "hidden_size": 48,
        "num_hidden_layers": 40,
        "num_attention_heads": 24,
        "use_swiglu_ffn": True,
    },
}


def record_tokens(model, name):
    for height, width in DINOV2_IMAGE_SHAPES:
        images = torch.tensor(normalize_channels_first(make_image(height, width)[None]))
        (tokens,) = model(images).last_hidden_state
        yield f"{name}/{height}x{width}", tokens.numpy()


def main():
    torch.set_grad_enabled(False)
    arrays = dict(
        record_tokens(Dinov2Model.from_pretrained("facebook/dinov2-small").eval(), "published")
    )
    for name, config in NARROW_CONFIGS.items():
        with tempfile.TemporaryDirectory() as directory:  # saved files have the hub's key names
            Dinov2Model(Dinov2Config(image_size=518, **config)).save_pretrained(directory)
            file = Path(directory, "model.safetensors")
            shapes = {key: value.shape for key, value in load_file(file).items()}
            save_file({key: tensor(key, shape) for key, shape in shapes.items()}, file)
            model = Dinov2Model.from_pretrained(directory).eval()
        arrays |= dict(record_tokens(model, name)) | {f"{name}/shapes": json.dumps(shapes).encode()}
    np.savez_compressed(Path(__file__).with_name("transformers.npz"), **arrays)


if __name__ == "__main__":
    main()
