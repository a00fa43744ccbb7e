"""Write small tars in the official layouts, and prepare them with the real tfds builders.

Run as ``python -m tests.data.tfds_archives DIRECTORY``, so that pytest imports no TensorFlow.
"""

import io
import os
import sys
import tarfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from rcnn_jax.data import VOC_CLASSES, open_classification_set, open_dataset
from rcnn_jax.errors import InputError
from tests.data.writers import (
    add_image,
    add_split,
    encode_image,
    make_noise_image,
    make_object_xml,
    make_official_header,
)

SPLITS = {"train": range(0, 6), "val": range(6, 9), "test": range(9, 12)}
IMAGENET_LABELS = {"n01440764": 0, "n01443537": 1, "n15075141": 999}


def disable_tfds_network(patch):
    """Set every option that keeps tfds off the network, and make its downloader raise."""
    patch.setenv("NO_GCE_CHECK", "true")
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.download import download_manager
    from tensorflow_datasets.core.utils import gcs_utils

    def raise_on_download(self, resource):
        raise ConnectionError(f"tests do not download {resource.url}")

    patch.setattr(gcs_utils, "_is_gcs_disabled", True)
    patch.setattr(visibility, "_current_available", {visibility.DatasetType.TFDS_PUBLIC})
    patch.setattr(download_manager.DownloadManager, "_download", raise_on_download)


def write_voc(root, year):
    rng = np.random.default_rng(year)
    for index in range(12):
        height, width = rng.integers(50, 500, 2)
        objects = []
        for _ in range(index % 4):
            x, y = (np.sort(rng.choice(side, 2, replace=False)) + 1 for side in (width, height))
            flags = f"<pose>Left</pose><truncated>0</truncated><difficult>{index % 2}</difficult>"
            xmin = f"{x[0]}.70000076293945" if index == 3 else x[0]  # VOC 2012 has such decimals
            objects.append(
                make_object_xml(rng.choice(VOC_CLASSES), (xmin, y[0], x[1], y[1]), flags)
            )
        pixels = make_noise_image(height, width, index)
        image = encode_image(
            pixels[..., 0] if index == 1 else pixels, orientation={2: 6, 5: 3}.get(index)
        )
        header = make_official_header(year)
        add_image(root, f"{index:06d}", *objects, size=(height, width), header=header, image=image)
    for name, indices in {**SPLITS, "trainval": range(9)}.items():
        add_split(root, name, "".join(f"{index:06d}\n" for index in indices))


def make_imagenet_image(label, index):
    return encode_image(make_noise_image(30, 40 + index, label))


def make_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_imagenet(archives):
    synsets = {
        f"{synset}.tar": make_tar(
            {f"{synset}_{i}.JPEG": make_imagenet_image(label, i) for i in (0, 1)}
        )
        for synset, label in IMAGENET_LABELS.items()
    }
    validation = {"ILSVRC2012_val_00000001.JPEG": make_imagenet_image(5, 0)}
    (archives / "ILSVRC2012_img_train.tar").write_bytes(make_tar(synsets))
    (archives / "ILSVRC2012_img_val.tar").write_bytes(make_tar(validation))


def main(directory):
    patch = pytest.MonkeyPatch()
    disable_tfds_network(patch)
    from tensorflow_datasets.core.download import checksums
    from tensorflow_datasets.object_detection.voc import Voc

    archives = directory / "archives"
    archives.mkdir()
    write_imagenet(archives)
    for config in Voc.BUILDER_CONFIGS:
        root = directory / "VOCdevkit" / f"VOC{config.year}"
        write_voc(root, int(config.year))
        for name in config.filenames.values():
            with tarfile.open(archives / name, "w") as tar:
                tar.add(root, os.fspath(root.relative_to(directory)))
    url_infos_of_fixtures = {
        url: checksums.compute_url_info(archives / official.filename)  # fails if a tar is missing
        for url, official in Voc.url_infos.items()
    }

    # These two errors can be tested only with TensorFlow imported.
    with pytest.raises(InputError, match=r"archives: VOCtrainval_06-Nov-2007\.tar"):
        open_dataset("tfds:voc/2007", tfds_dir=directory / "rejected", archives=archives)
    with patch.context() as outage_patch:
        outage_patch.setattr(
            Voc, "download_and_prepare", Mock(side_effect=ConnectionError("HTTP 503"))
        )
        with pytest.raises(InputError, match=r"HTTP 503.*VOCtrainval_06-Nov-2007\.tar"):
            open_dataset("tfds:voc/2007", tfds_dir=directory / "rejected")

    patch.setattr(Voc, "url_infos", url_infos_of_fixtures)
    for year in (2007, 2012):
        open_dataset(f"tfds:voc/{year}", tfds_dir=directory / "tfds", archives=archives)
    open_classification_set("tfds:imagenet2012", tfds_dir=directory / "tfds", archives=archives)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
