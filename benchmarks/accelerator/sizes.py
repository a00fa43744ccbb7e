"""The problem sizes of the accelerator benchmark. Smaller ones serve for dry runs on a CPU."""

from dataclasses import dataclass

VOC_TRAIN_IMAGES, VOC_TEST_IMAGES, PAPER_STEPS = 5011, 4952, 70_000


@dataclass(frozen=True)
class Sizes:
    """The input sizes. By default the experiment is a tenth of the paper's."""

    train_images: int = VOC_TRAIN_IMAGES // 10
    test_images: int = VOC_TEST_IMAGES // 10
    finetune_steps: int = PAPER_STEPS // 10
    experiment_options: tuple[str, ...] = ()
    """Further command-line options of the ``paper`` preset."""
    caffenet_width: float = 1.0
    region_count: int = 2000
    batch_size: int = 128
    short_side: int = 800
    """The short side of Mask R-CNN's input, in pixels."""
    object_count: int = 7
    """The number of objects in each image of Mask R-CNN's training step."""
    calls_per_round: int = 10
    """Calls between two synchronisations."""
    steps_per_round: int = 100
    """CaffeNet training steps between two synchronisations."""
