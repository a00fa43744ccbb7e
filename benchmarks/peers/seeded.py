"""Random weights under which a torchvision detector outputs many distinct detections."""

import numpy as np
import torch

OUTPUT_STDS = {
    "bn2": 0.3,
    "bn3": 0.3,
    "cls_logits": 2.0,
    "head.bbox_pred": 0.3,
    "cls_score": 2.5,
    "predictor.bbox_pred": 1.0,
    "mask_fcn_logits": 2.0,
}
"""By the suffix of a layer's name, and otherwise 1. Large residuals would amplify rounding."""


def as_tensor(image: np.ndarray, device: str = "cpu") -> torch.Tensor:
    """Convert a uint8 image ``[H, W, 3]`` to floats ``[3, H, W]`` from 0 to 1."""
    return torch.from_numpy(image).to(device).permute(2, 0, 1) / 255


@torch.no_grad()
def seed_weights(model: torch.nn.Module, image: np.ndarray) -> None:
    """Randomise every tensor, then centre and scale each layer's outputs on ``image``."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif tensor.ndim:
            tensor.uniform_(*(0.5, 1.5) if name.endswith(("weight", "var")) else (-0.1, 0.2))

    def calibrate_layer(layer: torch.nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
        name, hook = layers[layer]
        hook.remove()  # The RPN runs once for each level.
        mean = output.transpose(0, 1).flatten(1).mean(1)
        if getattr(layer, "bias", None) is not None:
            layer.bias -= mean
            output = (output.transpose(1, -1) - mean).transpose(1, -1)
        target_std = next((std for suffix, std in OUTPUT_STDS.items() if name.endswith(suffix)), 1)
        gain = target_std / output.std()
        for parameter in layer.state_dict(keep_vars=True).keys() & {"weight", "bias"}:
            getattr(layer, parameter).mul_(gain)
        return output * gain

    layers = {
        layer: (name, layer.register_forward_hook(calibrate_layer))
        for name, layer in model.named_modules()
        if hasattr(layer, "weight")
    }
    model.eval()([as_tensor(image)])
