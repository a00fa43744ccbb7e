"""Preparation of, and random access to, the data of a tfds builder.

The data is stored as ArrayRecord, which is read in any order and without TensorFlow. Only
preparing it needs TensorFlow.
"""

import tarfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import download_manager, extractor

from rcnn_jax.errors import InputError

_CORRUPT_MESSAGE = "cannot be read. If it is corrupt, delete it so that it is prepared again"


class ExampleSource:
    """Thread-safe access to the examples of one split, with their images still encoded."""

    def __init__(self, builder: Any, split: str) -> None:
        self._source = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
        self._lock = threading.Lock()  # The source opens and shares its readers without locking.
        self._directory = builder.data_dir

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            with self._lock:
                return self._source[index]
        except (OSError, RuntimeError, IndexError) as error:
            raise InputError(f"{self._directory}: {_CORRUPT_MESSAGE} ({error})") from error


def get_prepared_builder(
    make_builder: Callable[[], Any], archives: Path | None, *, tar_names: Sequence[str]
) -> Any:
    """Return a builder whose data is on disk as ArrayRecord, preparing the data if necessary.

    Args:
        make_builder: constructs the tfds builder.
        archives: the directory with the files ``tar_names``, or None to download them.
        tar_names: the official archives of the data set.
    """
    if not (builder := make_builder()).is_prepared():
        # tfds takes no lock, and all hosts of a job may get here at the same time.
        with filelock.FileLock(Path(builder.data_dir_root, f".{builder.name}.lock")):
            if not (builder := make_builder()).is_prepared():
                _prepare_data(builder, archives and Path(archives).expanduser(), tar_names)
    if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
        raise InputError(
            f"{builder.data_dir}: was not prepared as ArrayRecord; pass another tfds_dir"
        )
    return builder


def _prepare_data(builder: Any, archives: Path | None, tar_names: Sequence[str]) -> None:
    name, required_tars = f"tfds:{builder.info.full_name}", " and ".join(tar_names)
    array_record = tfds.core.FileFormat.ARRAY_RECORD
    if Path(builder.data_dir).exists():  # tfds would treat an incomplete directory as prepared.
        raise InputError(f"{builder.data_dir}: {_CORRUPT_MESSAGE}")
    # tfds would silently download a missing tar.
    if archives and (missing := [tar for tar in tar_names if not Path(archives, tar).is_file()]):
        raise InputError(f"{archives}: lacks {' and '.join(missing)}, required to prepare {name}")
    if not all(map(find_spec, ("tensorflow", "importlib_resources"))):
        raise InputError(
            f"{name} is not in {builder.data_dir_root}, and preparing it requires TensorFlow: "
            "pip install '.[prepare]'"
        )
    import tensorflow as tf

    # ImageNet's builder runs a few TensorFlow operations, which would allocate the GPU's memory.
    with suppress(RuntimeError):  # The caller has already initialised TensorFlow's devices.
        tf.config.set_visible_devices([], "GPU")
    config = tfds.download.DownloadConfig(manual_dir=archives, try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=config, file_format=array_record)
    except download_manager.NonMatchingChecksumError as error:
        raise InputError(
            f"{archives or name}: {required_tars} must be the complete official files. {error}"
        ) from error
    except (
        OSError,
        tfds.download.DownloadError,
        extractor.ExtractError,
        tarfile.TarError,
    ) as error:
        advice = f". Download {required_tars} manually and pass their directory as archives"
        raise InputError(
            f"{name}: cannot be prepared: {error}{'' if archives else advice}"
        ) from error
