"""Estimates the factor that scales features to the norm that the solvers' defaults assume."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from rcnn_jax.errors import require_positive
from rcnn_jax.stages.feature_sources import FeatureSource
from rcnn_jax.stages.inputs import get_image_digests, sample_proposals
from rcnn_jax.stored_names import stored_as
from rcnn_jax.training.runs import Run


@stored_as("ScaleSettings", "mean_norm images boxes_per_image")
@dataclass(frozen=True)
class ScaleSettings:
    """How features are scaled for the SVMs and the box regressors. The defaults are R-CNN's."""

    mean_norm: float = 20.0
    """The mean L2 norm of the scaled features, for which the default regularisation was chosen."""
    images: int = 200
    """The number of images that are sampled to estimate the mean norm."""
    boxes_per_image: int = 200
    """The number of proposals that are sampled from each of those images."""

    def __post_init__(self) -> None:
        require_positive(self, "mean_norm", "images", "boxes_per_image")


def compute_feature_scales(
    run: Run, source: FeatureSource, settings: ScaleSettings
) -> dict[str, float]:
    """Estimate each layer's scale factor from a seeded sample of the proposals."""
    dataset, proposals, layers = source.dataset, source.proposals, source.feature_sizes

    def compute_image_norms(index: int) -> dict[str, np.ndarray]:
        boxes = sample_proposals(proposals, index, settings.boxes_per_image)
        return source.download_rows(dataset.records[index], boxes, _compute_norms)

    inputs = source.network_inputs, get_image_digests(dataset), proposals, settings
    indices = np.random.default_rng(0).permutation(source.list_images_with_proposals())
    image_norms = run.stage("feature scale", inputs).map(
        compute_image_norms,
        indices[: settings.images].tolist(),
        like=dict.fromkeys(layers, np.zeros(0, np.float32)),
    )
    layer_norms = {
        layer: np.concatenate([norms[layer] for norms in image_norms]) for layer in layers
    }
    return {
        layer: settings.mean_norm / float(norms.mean()) if norms.any() else 1.0  # all zeros
        for layer, norms in layer_norms.items()
    }


@jax.jit
def _compute_norms(features: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {layer: jnp.linalg.norm(rows, axis=1) for layer, rows in features.items()}
