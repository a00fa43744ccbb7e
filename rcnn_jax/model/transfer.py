"""Transfers a trained model's parameters to other classes, for further training."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from rcnn_jax.detectors.spec import DetectorSpec, init_head_params
from rcnn_jax.errors import InputError
from rcnn_jax.model.model import Model
from rcnn_jax.structs import Tree


def transfer_model(
    model: Model, classes: Sequence[str], settings: DetectorSpec | None = None, *, seed: int = 0
) -> Model:
    """Return a model of ``classes`` that starts from the parameters of ``model``.

    Classes are matched by name. One that ``model`` has keeps its weights, a new one gets random
    weights, and the others are dropped. SVMs and ridge regressors are dropped too, since their
    stages fit them from scratch.

    Args:
        model: a trained model.
        classes: the new model's class names.
        settings: the new model's detector, by default the same. A head that only it has is random.
        seed: for the random weights.

    Raises:
        InputError: if a part of ``model`` does not fit ``settings``.
    """
    settings = settings or model.settings
    params = model.network_params
    if not settings.has_svm_heads:
        params |= _transfer_heads(model, classes, settings, seed)
    return replace(model, classes=tuple(classes), params=params, settings=settings, losses={})


def _transfer_heads(
    model: Model, classes: Sequence[str], settings: DetectorSpec, seed: int
) -> dict[str, Tree]:
    old_labels = {name: label for label, name in enumerate(model.classes)}
    label_pairs = [
        (old_labels[name], label) for label, name in enumerate(classes) if name in old_labels
    ]

    def transfer_array(initial: np.ndarray, trained: np.ndarray, larger: tuple[int, ...]) -> Tree:
        """Copy the matched classes. ``larger`` is the array's shape with one more class."""
        if initial.shape == larger:
            return trained
        # The class axis has equal blocks for the classes, followed by any for the background.
        axis = int(np.flatnonzero(np.subtract(larger, initial.shape))[0])
        block_size, result = larger[axis] - initial.shape[axis], initial.copy()
        source, target = np.moveaxis(trained, axis, 0), np.moveaxis(result, axis, 0)
        target[len(classes) * block_size :] = source[len(model.classes) * block_size :]
        for old_label, label in label_pairs:
            block = source[old_label * block_size :][:block_size]
            target[label * block_size :][:block_size] = block
        return result

    detector = settings.build(model.backbone, num_classes=len(classes))
    heads = jax.device_get(init_head_params(detector, seed))
    old_shapes = settings.get_param_shapes(model.backbone, len(model.classes))
    larger_shapes = settings.get_param_shapes(model.backbone, len(classes) + 1)
    for part in heads.keys() & model.params.keys():
        trained = jax.device_get(model.params[part])
        if jax.tree.map(np.shape, trained) != old_shapes[part]:
            raise InputError(f"params[{part!r}] of the initial model does not fit the new settings")
        heads[part] = jax.tree.map(transfer_array, heads[part], trained, larger_shapes[part])
    return heads
