"""``rcnn-jax train``."""

from rcnn_jax.cli.options.train import Train
from rcnn_jax.trainer import train
from rcnn_jax.training.process import prepare_process


def run_train(command: Train) -> None:
    """Configure the process, and call ``train`` with each option of ``command`` by its name."""
    prepare_process()
    options = dict(vars(command))
    train(output_directory=options.pop("out"), **options)
