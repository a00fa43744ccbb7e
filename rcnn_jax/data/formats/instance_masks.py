"""PNG instance masks beside the images, with one pixel value for each object."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from rcnn_jax.data.files import normalize_unicode
from rcnn_jax.data.formats.label_files.entries import DEFAULT_CLASS_NAME, ImageEntry
from rcnn_jax.data.formats.label_files.format import LabelFileFormat
from rcnn_jax.data.formats.label_files.reader import LoadEntryFn
from rcnn_jax.data.formats.mask_values import infer_mask_encoding, read_mask_entry
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.signatures import COCO_JSON, find_signature
from rcnn_jax.data.formats.yolo.config import CLASS_LIST_NAME, read_config
from rcnn_jax.data.image_names import normalize_image_name
from rcnn_jax.data.images import IMAGE_SUFFIXES
from rcnn_jax.data.problems import Problem
from rcnn_jax.errors import InputError

_WORDS = "masks?|instances?|inst|seg|segmentation|labels?|gt"
_FILE_AFFIXES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"[_. -](?:{_WORDS})$", rf"(?:[_. -](?:{_WORDS})){{2}}$", "^masks?[_-]")
]
_MASK_DIRECTORY = re.compile(
    rf"(?i:(?:^|[_ -])(?:{_WORDS}|annotations?)$|^masks?[_-](?:train|val|test))|Masks?$"
    "|^SegmentationObject$"
)
_IMAGE_DIRECTORY = re.compile(r"(?i)(?:images?|imgs?)$")


class InstanceMaskFormat(LabelFileFormat):
    """One PNG file per image, in a mask directory or with a suffix such as ``_mask``."""

    name = "masks"
    description = "PNG instance masks"
    has_file_per_image = True

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise a mask with the stem of an image, unless a COCO file may be its source."""
        if not (masks := set(self.find_label_files(files))):
            return None
        json_files = (path for path in files.get_paths(".json") if path.parent == files.path)
        if any(find_signature(path, [COCO_JSON]) for path in json_files):
            return None
        images = (path for suffix in IMAGE_SUFFIXES for path in files.get_paths(suffix))
        stems = {normalize_image_name(path.name) for path in images if path not in masks}
        for path in filter(masks.__contains__, files.get_paths(".png")):
            # Without any image, the source may be meant for --images.
            if not stems or not stems.isdisjoint(
                map(normalize_image_name, self.list_image_stems(path))
            ):
                return FormatMatch(MatchStrength.DERIVED, path)
        return None

    def find_label_files(self, files: SourceFiles) -> list[Path]:
        """Return the PNG files in mask directories, and those named as an image with an affix."""
        paths, depth = files.get_paths(".png"), len(files.path.parts)
        masks = [
            path
            for path in paths
            if _is_mask_directory(path.parts[depth:-1])
            or not files.image_stems.isdisjoint(self.list_image_stems(path)[1:])
        ]
        # The source may be the mask directory itself.
        return masks or (paths if _is_mask_directory(files.path.parts[-1:]) else [])

    def list_image_stems(self, label_file: Path) -> Sequence[str]:
        """Return the mask's own stem, and then the stem without an affix such as ``_mask``."""
        stem = normalize_unicode(label_file.stem)
        return [*dict.fromkeys([stem, *(affix.sub("", stem) for affix in _FILE_AFFIXES)])]

    def parse_file(self, path: Path) -> Iterator[ImageEntry]:
        """Return an empty entry, since only the requested split's masks are decoded."""
        yield ImageEntry("")

    def make_entry_loader(
        self, label_files: Sequence[Path], problems: list[Problem]
    ) -> LoadEntryFn:
        """Infer the meaning of the values from all splits, and return a decoder of one mask."""
        encoding = infer_mask_encoding(label_files, problems)
        return lambda entry, label_file: read_mask_entry(label_file, encoding)

    def read_class_names(self, root: Path) -> Mapping[str, str]:
        """Return the only class, which ``classes.txt`` may name."""
        path = root / CLASS_LIST_NAME
        names = [*read_config(path).class_names.values()] if path.is_file() else []
        if len(names) > 1:
            raise InputError(f"{path}: has {len(names)} names, but instance masks have one class")
        return {DEFAULT_CLASS_NAME: names[0] if names else DEFAULT_CLASS_NAME}


@lru_cache(maxsize=1024)
def _is_mask_directory(components: tuple[str, ...]) -> bool:
    """Decide by the innermost name that denotes either masks or images."""
    for name in reversed(components):
        if _IMAGE_DIRECTORY.search(name) or _MASK_DIRECTORY.search(name):
            return not _IMAGE_DIRECTORY.search(name)
    return False
