"""Adapts a recipe to continue from a trained model, whose architecture must stay as it is."""

import logging
from dataclasses import fields, replace

from rcnn_jax.data import Dataset
from rcnn_jax.detectors.methods import get_spec_type
from rcnn_jax.detectors.spec import DetectorSpec
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model
from rcnn_jax.recipes.defaults import DEFAULT_METHODS, get_default_method, small_recipe
from rcnn_jax.stages import Recipe

logger = logging.getLogger(__name__)

MAX_LISTED_CLASSES = 10


def make_continuation_recipe(
    model: Model, dataset: Dataset, method: str | type[DetectorSpec] | None
) -> Recipe:
    """Return the default recipe of ``method``, with the detector settings of ``model``.

    By default the method is the model's, except that Faster and Mask R-CNN become whichever of
    the two suits ``dataset``.

    Raises:
        InputError: if neither method's settings class derives from the other's.
    """
    initial_type = type(model.settings)
    default = get_default_method(dataset) if model.method in DEFAULT_METHODS else initial_type
    spec_type = get_spec_type(method or default)
    if not (issubclass(spec_type, initial_type) or issubclass(initial_type, spec_type)):
        raise InputError(f"method {spec_type.method!r} cannot continue from {model.method!r}")
    recipe = small_recipe(spec_type, model.backbone)
    names = {field.name for field in fields(recipe.detector)}  # type: ignore[arg-type]
    values = {name: value for name, value in vars(model.settings).items() if name in names}
    detector = recipe.detector.replace(**values)
    return replace(recipe, detector=detector, search=model.search, threshold=model.threshold)


def restore_anchors(recipe: Recipe, model: Model) -> Recipe:
    """Undo the fit of a recipe's anchors to the data, since the RPN was trained for its own."""
    if not (recipe.detector.rpn and (trained := model.settings.rpn)):
        return recipe
    rpn = replace(recipe.detector.rpn, sizes=trained.sizes, ratios=trained.ratios)
    return replace(recipe, detector=recipe.detector.replace(rpn=rpn))


def log_class_changes(model: Model, dataset: Dataset) -> None:
    """Log which of the data set's classes the model has, and which it gains and loses."""
    old_names, names = set(model.classes), set(dataset.classes)
    groups = {"keeps": names & old_names, "adds": names - old_names, "drops": old_names - names}
    for verb, group in groups.items():
        if group:
            listed = ", ".join(sorted(group)[:MAX_LISTED_CLASSES])
            ellipsis = ", ..." * (len(group) > MAX_LISTED_CLASSES)
            level = logging.WARNING if verb == "drops" else logging.INFO
            logger.log(level, f"the model {verb} {len(group)} classes: {listed}{ellipsis}")
