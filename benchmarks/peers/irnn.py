"""Two stacked four-direction IRNNs in idiomatic PyTorch: a Python loop over rows or columns."""

from functools import partial

import numpy as np
import torch

from benchmarks.peers.runtimes import DEVICE, Mode, list_modes, wait_for_tensor
from benchmarks.peers.timing import Baseline, time_baselines

DIRECTIONS = {"down": (1, 1), "up": (1, -1), "right": (2, 1), "left": (2, -1)}
"""The axis and the step of each sweep."""


def time_gradients(weights: dict[str, np.ndarray], features: np.ndarray) -> Baseline:
    """Time the gradient of half the sum of squares. The result is the input kernel's gradient.

    Channels are last, so that each step is one ``addmm``, and ``unbind`` avoids slicing.
    """
    params = {name: torch.tensor(array, device=DEVICE) for name, array in weights.items()}
    for name, tensor in params.items():
        tensor += torch.eye(len(tensor), device=DEVICE) if name.endswith((*DIRECTIONS,)) else 0
        tensor.requires_grad_()

    def apply_pointwise(name: str, inputs: torch.Tensor) -> torch.Tensor:
        kernel, bias = params[f"{name}.kernel"].flatten(0, -2), params[f"{name}.bias"]
        return torch.nn.functional.linear(inputs, kernel.T, bias)

    def run_sweep(
        inputs: torch.Tensor, matrix: torch.Tensor | None, axis: int, step: int
    ) -> torch.Tensor:
        lines = inputs.movedim(axis, 0)
        states: list[torch.Tensor] = []
        for line in lines.flatten(1, 2).unbind()[::step]:
            if states:
                line = line + states[-1] if matrix is None else line.addmm(states[-1], matrix)
            states.append(line.relu())
        return torch.stack(states[::step]).view(lines.shape).movedim(0, axis)

    def compute_gradient(mode: Mode, inputs: torch.Tensor) -> torch.Tensor:
        with mode.autocast():
            hidden = apply_pointwise("input", inputs)
            for layer in (1, 2):
                states = [
                    run_sweep(hidden, params.get(f"irnn{layer}.{name}"), *direction)
                    for name, direction in DIRECTIONS.items()
                ]
                hidden = apply_pointwise(f"irnn{layer}", torch.cat(states, dim=-1))
            output = hidden.relu()
        gradients = torch.autograd.grad(output, [*params.values(), inputs], output)
        return wait_for_tensor(gradients[list(params).index("input.kernel")])

    peers = {
        name: partial(compute_gradient, mode)
        for name, mode in list_modes("PyTorch").items()
        if "channels last" not in name  # The layout option does not affect this code.
    }
    baseline = time_baselines(peers, torch.tensor(features, device=DEVICE, requires_grad=True))
    return baseline._replace(result=baseline.result[0, 0].cpu().numpy())
