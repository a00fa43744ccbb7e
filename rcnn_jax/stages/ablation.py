"""R-CNN's heads on each of a network's layers, from one pass over the images."""

from collections.abc import Sequence

from rcnn_jax.data import Dataset
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.model.predictors import RegionPredictor, Variant
from rcnn_jax.stages.detect import run_predictor
from rcnn_jax.stages.inputs import Proposals, check_proposals, get_image_digests, get_network_inputs
from rcnn_jax.stages.recipe import Recipe
from rcnn_jax.stages.regress import train_regressors
from rcnn_jax.stages.svms import train_layer_svms
from rcnn_jax.structs import Detections
from rcnn_jax.training.runs import Run

type Split = tuple[Dataset, Proposals]


def compare_layers(
    run: Run, model: Model, train: Split, test: Split, recipe: Recipe
) -> dict[str, Sequence[Detections]]:
    """Train SVMs on every layer and one set of box regressors, and test each combination.

    Returns:
        Each test record's detections, under names such as ``fc6 svm`` and ``fc6 svm_bbox``. A model
        that has a softmax adds ``softmax``.

    Raises:
        InputError: if the detector has no SVMs, or uses a second round or flips.
    """
    settings, (dataset, _) = model.settings, test
    if not settings.has_svm_heads:
        raise InputError(f"the layer ablation needs SVMs, which method {model.method!r} lacks")
    if settings.refine.has_extra_passes:
        raise InputError("the layer ablation needs refine.rounds=1 and refine.flip=False")
    layers = list(settings.get_feature_sizes(model.backbone))
    svms = train_layer_svms(run, model, *train, layers, recipe.svm, recipe.scaling)
    model = train_regressors(run, model, *train, recipe.regression, recipe.scaling)
    svm_heads = {layer: f"svm on {layer}" for layer in layers}
    variants = {
        f"{layer} {name}": Variant(name, svm_heads[layer])
        for layer in layers
        for name in ("svm", "svm_bbox")
    }
    variants |= {"softmax": Variant("softmax")} if "softmax" in model.params else {}
    predictor = RegionPredictor(
        model.backbone,
        settings,
        model.params | {svm_heads[layer]: svms[layer] for layer in layers},
        run.mesh,
        variants=variants,
        extra_heads={head: layer for layer, head in svm_heads.items()},
    )
    params, proposals = {**model.params, "svms": svms}, check_proposals(model, *test)
    inputs = get_network_inputs(model), settings, params, get_image_digests(dataset), proposals
    stage = run.stage("test layers", *inputs)
    return run_predictor(stage, predictor, model, dataset, proposals)
