"""Command-line parsing and process setup, shared by all experiments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tyro

from experiments.settings import Experiment
from rcnn_jax import stages
from rcnn_jax.cli.failures import report_failures
from rcnn_jax.errors import InputError
from rcnn_jax.training import hosts
from rcnn_jax.training.hardware_report import report_hardware
from rcnn_jax.training.process import prepare_process
from rcnn_jax.training.runs import check_run_directory


def launch_experiment[Settings: Any](
    module: str,
    presets: Mapping[str, Settings],
    run_experiment: Callable[[stages.Run, Settings], None],
    arguments: list[str],
) -> None:
    """Parse the settings, open their run directory, and call ``run_experiment(run, settings)``.

    Args:
        module: The experiment's module name, for the usage line.
        presets: The default settings by preset name. The first is the default preset.
        run_experiment: The experiment.
        arguments: An optional preset name, followed by options that override its settings.
    """
    has_preset_name = bool(arguments) and arguments[0] in presets
    preset_name, *options = arguments if has_preset_name else [next(iter(presets)), *arguments]
    with report_failures():
        program = f"python -m experiments.{module} [{'|'.join(presets)}]"
        settings = parse_settings(presets[preset_name], options, program)
        hosts.join()
        prepare_process()
        report_hardware()
        check_run_directory(settings.run_dir)
        with stages.open_run(settings.run_dir) as run:
            run_experiment(run, settings)


def parse_settings[Settings](preset: Settings, arguments: list[str], program: str = "") -> Settings:
    """Return ``preset`` with the command-line ``arguments`` applied."""
    config = (tyro.conf.AvoidSubcommands,)
    settings: Any = tyro.cli(
        type(preset), default=preset, args=arguments, prog=program, config=config
    )
    return _resolve_weight_source(settings, preset) if isinstance(preset, Experiment) else settings


def _resolve_weight_source(settings: Experiment, preset: Experiment) -> Any:
    """Let ``--weights`` override the preset's ``pretrain_data``, and vice versa."""
    if settings.weights and settings.pretrain_data:
        if settings.weights == preset.weights:
            return replace(settings, weights=None)
        if settings.pretrain_data == preset.pretrain_data:
            return replace(settings, pretrain_data=None)
    if bool(settings.weights) == bool(settings.pretrain_data):
        raise InputError(
            "exactly one of --weights and --pretrain-data is required; "
            f"got {settings.weights!r} and {settings.pretrain_data!r}"
        )
    return settings
