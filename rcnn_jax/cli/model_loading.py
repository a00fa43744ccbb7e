"""Model loading for ``rcnn-jax detect`` and ``rcnn-jax evaluate``."""

import logging
from typing import Any

from rcnn_jax.cli.options.detect import Detect
from rcnn_jax.cli.options.evaluate import Evaluate
from rcnn_jax.errors import InputError
from rcnn_jax.model import Model, load
from rcnn_jax.training.hardware_report import report_hardware

logger = logging.getLogger(__name__)


def load_requested_model(command: Detect | Evaluate) -> Model:
    """Load ``--model``, and apply ``--rounds``, ``--voting`` and ``--flip`` to it.

    Raises:
        InputError: If one of those options is given for a model without box regressors.
    """
    model = load(command.model)
    options: dict[str, Any] = {"rounds": command.rounds} if command.rounds else {}
    options |= {"voting": command.voting} if command.voting else {}
    options |= {"flip": command.flip == "on"} if command.flip else {}
    if options and "bbox" not in model.params:
        raise InputError(
            f"{command.model}: --rounds, --voting and --flip require a model with box regressors"
        )
    report_hardware()
    if model.uses_imported_proposals and not (isinstance(command, Evaluate) and command.proposals):
        logger.warning(
            "the model was trained on imported proposals but runs on selective search here, which "
            "may lower its accuracy; 'evaluate' accepts a proposal file with --proposals"
        )
    return model.refined(**options)
