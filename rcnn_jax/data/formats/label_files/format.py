"""The base class of the formats that differ only in how a label file is recognised and parsed."""

import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from rcnn_jax.data.dataset_builder import build_dataset
from rcnn_jax.data.formats.base import DataFormat, ReadOptions
from rcnn_jax.data.formats.label_files import discovery
from rcnn_jax.data.formats.label_files.entries import PARSE_ERRORS, ImageEntry, make_parse_error
from rcnn_jax.data.formats.label_files.image_index import ImageIndex
from rcnn_jax.data.formats.label_files.pairing import LocatedEntry, pair_with_images
from rcnn_jax.data.formats.label_files.reader import (
    LoadEntryFn,
    find_unannotated_images,
    read_paired_images,
    remove_unfinished_entries,
    rename_classes,
)
from rcnn_jax.data.formats.label_files.splits import (
    Components,
    infer_image_splits,
    infer_label_splits,
)
from rcnn_jax.data.formats.matching import FormatMatch, MatchStrength, SourceFiles
from rcnn_jax.data.formats.signatures import Signature
from rcnn_jax.data.labelled import check_pixel_coordinates
from rcnn_jax.data.problems import Problem, get_error_problems, make_problem, raise_if_errors
from rcnn_jax.data.records import Dataset
from rcnn_jax.data.split_roles import get_split_role
from rcnn_jax.errors import InputError, make_unknown_split_error

type SplitsByFile = dict[Path, Sequence[str]]


class LabelFileFormat(DataFormat):
    """A format whose subclass declares ``signatures`` and implements ``parse_file``.

    This class finds the label files, infers the splits from their paths, pairs the entries with
    images, and validates both. A source is a directory or one label file.
    """

    signatures: tuple[Signature, ...] = ()
    """A label file matches one of these."""
    has_file_per_image: bool = False
    """Whether each label file is named after its only image."""
    lists_unfinished_images: bool = False
    """Whether the labelling tool also writes an entry for an image that nobody has viewed."""

    @abstractmethod
    def parse_file(self, path: Path) -> Iterable[ImageEntry]:
        """Return the entries of a label file. Any of ``PARSE_ERRORS`` marks it as unusable."""

    def make_entry_loader(
        self, label_files: Sequence[Path], problems: list[Problem]
    ) -> LoadEntryFn:
        """Return a function that completes an entry in a worker thread, if that is expensive.

        Args:
            label_files: those of all splits.
            problems: to which problems of the whole source are appended.
        """
        return lambda entry, label_file: entry

    def read_class_names(self, root: Path) -> Mapping[str, str]:
        """Return the classes in label order by their name in the entries, if they are declared."""
        return {}

    def list_image_stems(self, label_file: Path) -> Sequence[str]:
        """Return the possible stems of the image, best first, if ``has_file_per_image``."""
        return [label_file.stem]

    def match(self, files: SourceFiles) -> FormatMatch | None:
        """Recognise a file with one of the ``signatures``."""
        example = discovery.find_example_file(files, self.signatures)
        return FormatMatch(MatchStrength.SIGNATURE, example) if example else None

    def find_label_files(self, files: SourceFiles) -> list[Path]:
        """Return the files with a signature, and those whose name implies that they should."""
        if not files.path.is_dir():
            return [files.path]
        if self.has_file_per_image:
            return discovery.find_single_image_files(files, self.signatures)
        return discovery.find_multi_image_files(files, self.signatures)

    def list_image_names(self, label_file: Path, *, require_objects: bool) -> Sequence[str]:
        """Return the names of a label file's images, or of those with an object."""
        if not self.has_file_per_image:
            entries = self.parse_file(label_file)
            return [entry.name for entry in entries if entry.objects or not require_objects]
        if require_objects:
            load_entry = self.make_entry_loader([label_file], [])
            entries = self.parse_file(label_file)
            if not any(load_entry(entry, label_file).objects for entry in entries):
                return []
        return self.list_image_stems(label_file)

    def assign_splits(self, source: Path, label_files: Sequence[Path]) -> SplitsByFile:
        """Return the splits of each label file, by default at most one that its path names."""
        depth = len(source.parts) if source.is_dir() else -2
        locations = {
            path: path.parts[depth:-1] + (() if self.has_file_per_image else (path.stem,))
            for path in label_files
        }
        splits = infer_label_splits(set(locations.values()))
        return {path: [*filter(None, [splits[location]])] for path, location in locations.items()}

    def list_splits(self, path: Path) -> Sequence[str]:
        """Return the splits that the paths of the label files, or of their images, name."""
        files = SourceFiles(discovery.make_absolute(path))
        splits_by_file = self._list_label_files(files)
        if self.has_file_per_image:
            return _list_split_names(splits_by_file, [])
        index = ImageIndex(partial(discovery.list_source_images, files, splits_by_file, None))
        entries, _ = self._parse_files(files.path, splits_by_file, index)
        return _list_split_names(splits_by_file, entries)

    def read_split(self, path: Path, split: str | None, options: ReadOptions) -> Dataset:
        """Read one split, or all label files."""
        files = SourceFiles(source := discovery.make_absolute(path))
        splits_by_file = self._list_label_files(files)
        image_directory = options.image_directory
        index = ImageIndex(
            partial(discovery.list_source_images, files, splits_by_file, image_directory)
        )
        # All splits are parsed, because they need the same classes.
        entries, errors = self._parse_files(source, splits_by_file, index)
        problems = [
            problem
            for label_file, file_problems in errors.items()
            for problem in file_problems
            if not split or split in (splits_by_file[label_file] or [split])
        ]
        pairs = pair_with_images(entries, index, use_stated_paths=not image_directory)
        selected = [pair for pair in pairs if not split or split in pair.located.splits]
        if not selected:
            raise_if_errors(problems)
            if split and split not in (splits := _list_split_names(splits_by_file, entries)):
                raise make_unknown_split_error(path, split, splits)
            raise InputError(f"{path}: split {split or 'all'!r} has no images")
        if self.lists_unfinished_images:
            selected = remove_unfinished_entries(selected, problems)
        if source.is_dir():
            parents = {pair.path.parts[:-1] for pair in selected}
            nearby = (image for image in index.paths if not split or image.parts[:-1] in parents)
            problems += find_unannotated_images(path, nearby, pairs)
        outside = [located.filename for located in entries if not located.splits]
        if outside and get_split_role(split or "") == "train":
            values = {"count": len(outside), "example": outside[0]}
            problems.append(make_problem("images_outside_splits", path, **values))
        load_entry = self.make_entry_loader([*splits_by_file], problems)
        images = read_paired_images(selected, options, problems, load_entry)
        check_pixel_coordinates(path, [labelled for image in images for labelled in image.objects])
        classes = _list_classes(entries)
        if class_names := self.read_class_names(source if source.is_dir() else source.parent):
            classes = [*dict.fromkeys(class_names.values())]
            if classes != [*class_names]:
                images = [rename_classes(image, class_names) for image in images]
        return build_dataset(
            f"{source.name} {split or 'all'}",
            images,
            classes=classes if options.classes is None else options.classes,
            protocol=self.protocol,
            problems=problems,
        )

    def find_sibling_splits(self, path: Path) -> Mapping[str, Path]:
        """Return the other splits' label files, if ``path`` is a label file of many images."""
        if path.is_dir() or self.has_file_per_image:
            return {}
        return discovery.find_sibling_split_files(path, self.signatures)

    def _list_label_files(self, files: SourceFiles) -> SplitsByFile:
        if not (label_files := self.find_label_files(files)):
            raise InputError(f"{files.path}: contains no labels as {self.description}")
        return self.assign_splits(files.path, label_files)

    def _parse_files(
        self, source: Path, splits_by_file: SplitsByFile, index: ImageIndex
    ) -> tuple[list[LocatedEntry], dict[Path, Sequence[Problem]]]:
        """Return the entries of the usable files, and the problems of the others."""
        depth = len(source.parts) if source.is_dir() else -1
        entries, errors = list[LocatedEntry](), dict[Path, Sequence[Problem]]()
        for path, splits in splits_by_file.items():
            try:
                file_entries = [*self.parse_file(path)]
            except PARSE_ERRORS as error:
                cause = (
                    error if isinstance(error, InputError) else make_parse_error(path, "", error)
                )
                errors[path] = get_error_problems(cause, path)
                continue
            directory = path.parts[depth:-1]
            if self.has_file_per_image:
                stems = self.list_image_stems(path)
                stem = next(filter(index.has_stem, stems[:-1]), stems[-1])
                entries += (
                    LocatedEntry(entry, path, splits, directory, (), stem) for entry in file_entries
                )
            else:
                entries += _locate_named_entries(file_entries, path, splits, directory)
        return entries, errors


def _locate_named_entries(
    entries: Sequence[ImageEntry], label_file: Path, splits: Sequence[str], directory: Components
) -> Iterator[LocatedEntry]:
    """Merge the entries of each image in one file, and assign their splits."""
    entries_by_name = defaultdict(list)
    for entry in entries:
        entries_by_name[entry.name].append(entry)
    paths = {name: _split_image_name(name) for name in entries_by_name}
    image_splits = infer_image_splits({parts[:-1] for parts in paths.values()})
    has_role = any(map(get_split_role, splits))
    # train_labels.csv may name images in a directory train.
    prefix = (label_file.stem,) if get_split_role(label_file.stem) else ()
    for name, (entry, *others) in entries_by_name.items():
        if others:
            entry = entry._replace(
                objects=[labelled for item in (entry, *others) for labelled in item.objects],
                problems=[problem for item in (entry, *others) for problem in item.problems],
            )
        parent, filename = paths[name][:-1], paths[name][-1]
        image_split = None if has_role else image_splits[parent]
        entry_splits = [image_split] if image_split else splits
        yield LocatedEntry(entry, label_file, entry_splits, directory, parent or prefix, filename)


def _split_image_name(name: str) -> Components:
    parts = name.replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", os.curdir, os.pardir)) or ("",)


def _list_split_names(splits_by_file: SplitsByFile, entries: Sequence[LocatedEntry]) -> list[str]:
    parsed_files = {located.label_file for located in entries}
    other_splits = [splits for path, splits in splits_by_file.items() if path not in parsed_files]
    all_splits = [*(located.splits for located in entries), *other_splits]
    return sorted({name for splits in all_splits for name in splits})


def _list_classes(entries: Sequence[LocatedEntry]) -> list[str]:
    """Return the sorted class names, with class indices in numerical order."""
    names = {labelled.class_name for located in entries for labelled in located.entry.objects}
    return sorted(
        names, key=lambda name: (not name.isdecimal(), name.isdecimal() * len(name), name)
    )
