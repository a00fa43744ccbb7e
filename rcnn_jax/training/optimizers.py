"""Training settings, and the optax optimisers that they describe."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import jax
import numpy as np
import optax
from jax.tree_util import DictKey

from rcnn_jax.errors import InputError, require_choices, require_fraction, require_positive
from rcnn_jax.nets import Backbone
from rcnn_jax.nets.backbones.protocol import STATE_KEY
from rcnn_jax.stored_names import stored_as
from rcnn_jax.structs import Tree
from rcnn_jax.training.augmentation import Augmentation


@stored_as(
    "TrainingSettings",
    "steps batch_size optimizer learning_rate drop_every final_rate warmup_steps momentum "
    "weight_decay clip_norm head_rate frozen seed",
    added="layer_decay layer_order mirror augmentation trained_parts includes_difficult "
    "validates_start",
    unkeyed="microbatch_size",
)
@dataclass(frozen=True)
class TrainingSettings:
    """How a network is trained. The defaults are R-CNN's fine-tuning."""

    steps: int = 70_000
    """The number of parameter updates."""
    batch_size: int = 128
    """The number of examples in a step, summed over all devices."""
    microbatch_size: int | None = None
    """The maximum number of examples per device and pass. It changes only the memory used."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """``sgd`` is Caffe's: the learning rate applies before the momentum, doubled for biases."""
    learning_rate: float = 1e-3
    """The backbone's peak learning rate."""
    drop_every: int | None = 20_000
    """Steps between tenfold drops of the learning rate. None gives a warm-up and a cosine decay."""
    final_rate: float | None = None
    """If given, the learning rate decays exponentially to this value instead."""
    warmup_steps: int = 0
    """The length of the linear warm-up. With a cosine decay, 0 means a twentieth of the steps."""
    momentum: float = 0.9
    """SGD's momentum, or AdamW's first-moment decay."""
    weight_decay: float = 5e-4
    """Applies only to the parameters named ``kernel``."""
    clip_norm: float | None = None
    """The maximum global norm of the gradient. None disables clipping."""
    head_rate: float = 10.0
    """The new layers' learning rate, as a multiple of the backbone's."""
    frozen: tuple[str, ...] = ()
    """The backbone's layers that are not trained: names such as conv1 or layer1, or ``all``.
    ``early`` stands for the backbone's first layers, and ``norms`` for the scales and biases of
    its normalisation layers."""
    seed: int = 0
    """Determines the new heads' initial values, the batches and all sampling."""
    layer_decay: float = 1.0
    """Each of the backbone's layers has this multiple of the next layer's learning rate."""
    layer_order: tuple[str, ...] = ()
    """The backbone's layers for ``layer_decay``, first to last. By default the backbone's own."""
    mirror: bool = True
    """Whether half of the training images or crops are flipped horizontally."""
    augmentation: Augmentation | None = None
    """Random scales, crops and colours for whole images. It disables the feature cache."""
    trained_parts: tuple[str, ...] = ()
    """If given, only these top-level parts of the parameters are trained, such as ``mask``."""
    includes_difficult: bool = False
    """Whether a detector on whole images trains on difficult objects, which are otherwise
    background. It applies to neither crowds nor tiles."""
    validates_start: bool = False
    """Whether the initial parameters are a candidate too, when validation selects a checkpoint."""

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "batch_size", "microbatch_size", "learning_rate", "drop_every")
        require_positive(self, "final_rate", "clip_norm", "layer_decay")
        require_fraction(self, "layer_decay")
        for name in ("steps", "warmup_steps", "seed"):
            if (value := getattr(self, name)) < 0:
                raise InputError(f"TrainingSettings: {name} must be >= 0; got {value}")

    @property
    def freezes_all(self) -> bool:
        """Whether the whole backbone is frozen."""
        return "all" in self.frozen

    def resolve_frozen(self, backbone: Backbone, params: Tree) -> "TrainingSettings":
        """Return the settings with ``early`` and ``norms`` replaced by the backbone's own paths.

        It also fills in ``layer_order``. The optimiser takes the result, and cache keys hold the
        unresolved settings.

        Args:
            backbone: declares its early layers and its norms.
            params: the backbone's parameters, or their shapes.

        Raises:
            InputError: if ``frozen`` names a layer that the backbone lacks.
        """
        frozen, order = backbone.resolve_frozen(self.frozen, params), self.layer_order
        if self.layer_decay < 1 and not order:
            order = backbone.network.list_layers(params)
        return replace(self, frozen=frozen, layer_order=order)


ADAMW = TrainingSettings(optimizer="adamw", drop_every=None, head_rate=1.0)
"""AdamW with a cosine decay from 1e-3: the base of the default recipes' settings."""


def make_schedule(settings: TrainingSettings) -> optax.Schedule:
    """Create the function from a step to the backbone's learning rate."""
    if settings.final_rate or settings.drop_every:
        decay = partial(optax.exponential_decay, settings.learning_rate)
        if settings.final_rate:
            schedule = decay(settings.steps, settings.final_rate / settings.learning_rate)
        else:
            schedule = decay(settings.drop_every, 0.1, staircase=True)
        warmup = optax.linear_schedule(1e-3, 1, settings.warmup_steps)
        return (lambda step: warmup(step) * schedule(step)) if settings.warmup_steps else schedule
    warmup_steps = min(settings.warmup_steps, settings.steps - 1) or settings.steps // 20
    return optax.warmup_cosine_decay_schedule(
        settings.learning_rate / 100, settings.learning_rate, warmup_steps, settings.steps
    )


def make_optimizer(settings: TrainingSettings) -> optax.GradientTransformation:
    """Create the optimiser for a detector's parameters: a ``backbone`` and any other layers.

    Its ``init`` raises an ``InputError`` if an entry of ``settings.frozen`` matches no parameter.
    """
    is_caffe = settings.optimizer == "sgd"

    def scale_by_relative_rate(path: Tree, update: jax.Array) -> jax.Array:
        layer_rate = _get_relative_rate(path, update.ndim, settings)
        return update * layer_rate * (2.0 if is_caffe and path[-1] == DictKey("bias") else 1.0)

    def mark_kernels(params: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: path[-1] == DictKey("kernel"), params)

    def mark_trainable(params: Tree) -> Tree:
        _check_frozen_paths(params, settings)
        return jax.tree.map_with_path(lambda path, _: not is_frozen(path, settings), params)

    descent = optax.chain(
        optax.add_decayed_weights(settings.weight_decay, mask=mark_kernels),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(scale_by_relative_rate, updates)),
        optax.scale_by_learning_rate(make_schedule(settings)),
    )
    if is_caffe:
        optimizer = optax.chain(descent, optax.trace(settings.momentum))
    else:
        optimizer = optax.chain(optax.scale_by_adam(b1=settings.momentum), descent)
    if settings.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)
    return optax.partition({True: optimizer, False: optax.set_to_zero()}, mark_trainable)


def _get_relative_rate(path: Tree, rank: int, settings: TrainingSettings) -> Tree:
    """Return a parameter's multiple of the learning rate. Stacked layers have one for each row."""
    if path[0].key != "backbone":
        return settings.head_rate
    if settings.layer_decay == 1:
        return 1.0
    depths = [
        depth for depth, name in enumerate(reversed(settings.layer_order)) if name == path[1].key
    ]
    if not depths:
        raise InputError(
            f"layer_order lacks the backbone's layer {path[1].key!r}. To use the backbone's own "
            "order, first call TrainingSettings.resolve_frozen(backbone, params)"
        )
    rates = settings.layer_decay ** np.array(depths[::-1], np.float32)
    return rates.reshape(-1, *[1] * (rank - 1)) if len(depths) > 1 else rates[0]


def is_frozen(path: Tree, settings: TrainingSettings) -> bool:
    """Return whether training leaves the parameter at the JAX key ``path`` unchanged.

    ``settings`` must come from ``resolve_frozen`` if it names ``early`` or ``norms``.
    """
    if settings.trained_parts and path[0].key not in settings.trained_parts:
        return True
    if path[0].key != "backbone":
        return False
    prefixes = _list_path_prefixes(path[1:])
    return settings.freezes_all or not {STATE_KEY, *settings.frozen}.isdisjoint(prefixes)


def _list_path_prefixes(path: Tree) -> list[str]:
    names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    return ["/".join(names[:length]) for length in range(1, len(names) + 1)]


def _check_frozen_paths(params: Tree, settings: TrainingSettings) -> None:
    if unknown := sorted(set(settings.trained_parts) - params.keys()):
        raise InputError(f"trained_parts must be among {sorted(params)}; got {unknown}")
    leaves = jax.tree.leaves_with_path(params.get("backbone", {}))
    prefixes = {prefix for path, _ in leaves for prefix in _list_path_prefixes(path)}
    if not settings.freezes_all and (unknown := sorted(set(settings.frozen) - prefixes)):
        raise InputError(
            f"cannot freeze {', '.join(unknown)}: the backbone has no such parameter. For 'early' "
            "and 'norms', first call TrainingSettings.resolve_frozen(backbone, params)"
        )
