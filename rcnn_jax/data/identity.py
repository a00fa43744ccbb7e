"""Image identity: by content, and by the source name that augmented copies share."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import PurePosixPath

from rcnn_jax.data.records import Dataset, Record

_AUGMENTED_NAMES = (
    re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+(?:\.\w+)?", re.IGNORECASE),
    re.compile(r"(.+?)(?:_aug_?|[ _-](?i:augmented)[ _-]?)\d*"),
    re.compile(r"aug(?:mented)?_?\d+_(.+)"),
)
"""Roboflow's ``NAME_jpg.rf.HASH``, and the ``NAME_aug3`` or ``aug_3_NAME`` of scripts.

``cam_Aug01`` and ``field-aug-01`` are dates, and do not match.
"""
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class ImageSet:
    """A set of images whose membership test also matches their copies. It stores only digests.

    Equal names alone do not make two images copies, since splits often reuse file names. The field
    names are JSON keys in saved models.
    """

    contents: frozenset[str] = frozenset()
    original_names: frozenset[str] = frozenset()  # of the images that are not augmented copies
    source_names: frozenset[str] = frozenset()  # of the augmented copies' sources

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> "ImageSet":
        """Build the set of the images of ``records``. A tile counts as its full image."""
        return cls.from_names(map(_get_name_and_digest, records))

    @classmethod
    def from_names(cls, images: Iterable[tuple[str, str]]) -> "ImageSet":
        """Build the set from each image's file stem and its digest, which may be empty."""
        keys = [_compute_keys(*image) for image in images]
        return cls(
            frozenset(content for content, _, _ in keys if content),
            frozenset(name for _, name, is_copy in keys if not is_copy),
            frozenset(name for _, name, is_copy in keys if is_copy),
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, str]) -> "ImageSet":
        """Restore the set from the result of ``as_json``."""
        return cls(**{name: frozenset(digests.split()) for name, digests in stored.items()})

    def as_json(self) -> dict[str, str]:
        """Return each field as a string of sorted digests."""
        return {field.name: " ".join(sorted(getattr(self, field.name))) for field in fields(self)}

    def __contains__(self, record: Record) -> bool:
        content, name, is_copy = _compute_keys(*_get_name_and_digest(record))
        shares_source = name in self.source_names or (is_copy and name in self.original_names)
        return content in self.contents or shares_source

    def __or__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(*(getattr(self, f.name) | getattr(other, f.name) for f in fields(self)))

    def count_records(self, records: Iterable[Record]) -> int:
        """Count the ``records`` that are in the set."""
        return sum(record in self for record in records)


def remove_images(dataset: Dataset, images: ImageSet) -> Dataset:
    """Return ``dataset`` without the records that are in ``images``."""
    return replace(dataset, records=[record for record in dataset.records if record not in images])


def remove_shared_images(dataset: Dataset, other: Dataset) -> Dataset:
    """Return ``dataset`` without the images of ``other`` and their copies, under any name."""
    return remove_images(dataset, ImageSet.from_records(other.records))


def select_representatives(records: Iterable[Record]) -> list[Record]:
    """Return the first of ``records`` with each content, and with each augmented source."""
    keyed = [(record, *_compute_keys(*_get_name_and_digest(record))) for record in records]
    sources = {name for _, _, name, is_copy in keyed if is_copy}
    representatives, visited = [], set[str]()
    for record, content, name, _ in keyed:
        keys = {content or record.id, *({name} & sources)}
        if not keys & visited:
            representatives.append(record)
        visited |= keys
    return representatives


def _get_name_and_digest(record: Record) -> tuple[str, str]:
    record = record.parent or record
    return PurePosixPath(record.id).name, record.digest


def _compute_keys(name: str, digest: str) -> tuple[str, str, bool]:
    """Return the digests of the content and of the source's name, and whether it is augmented."""
    source = next(filter(None, (pattern.fullmatch(name) for pattern in _AUGMENTED_NAMES)), None)
    encoded_name = (source[1] if source else name).encode(errors="backslashreplace")
    name_digest = hashlib.sha256(encoded_name).hexdigest()[:_DIGEST_LENGTH]
    return digest[:_DIGEST_LENGTH], name_digest, source is not None
