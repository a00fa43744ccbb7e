"""Selection of validation images from a data set that has no validation split."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain

from rcnn_jax.data.identity import ImageSet, remove_shared_images, select_representatives
from rcnn_jax.data.records import Dataset, Record


def select_held_out_images(dataset: Dataset) -> Dataset | None:
    """Select a stratified sample: a fifth of a small data set, and less of a large one.

    An image's stratum is its rarest class. If the strata are too small to fill the sample, other
    images are added, as long as each class keeps half of its images for training. Copies of one
    source count as one image and stay together.

    Returns:
        The sample, or None if it or the remainder would have no objects.
    """
    shuffled = select_representatives(sorted(dataset.records, key=lambda record: record.digest))
    image_count = len(shuffled)
    target_count = min(image_count // 5, 40 + image_count // 20, 1000)
    labels = {record: record.truth.labels[~record.truth.difficult].tolist() for record in shuffled}
    object_counts, strata = Counter(chain(*labels.values())), defaultdict(list)
    for record, record_labels in labels.items():
        strata[min(record_labels, key=object_counts.__getitem__, default=-1)].append(record)
    selected: set[Record] = set()
    for stratum in strata.values() if target_count else ():
        quota = round(target_count / image_count * len(stratum))
        selected.update(stratum[: max(quota, len(stratum) >= 4)])
    image_counts = Counter(chain(*map(set, labels.values())))
    selected_counts = Counter(chain(*(set(labels[record]) for record in selected)))
    for record, record_labels in labels.items():
        keeps_half = all(
            2 * (selected_counts[label] + 1) <= image_counts[label] for label in record_labels
        )
        if len(selected) < target_count and record not in selected and keeps_half:
            selected.add(record)
            selected_counts.update(set(record_labels))
    selected_images = ImageSet.from_records(selected)
    records = [record for record in dataset.records if record in selected_images]
    sample = replace(dataset, name=f"{dataset.name}, held out", records=records, problem_records=())
    is_usable = sample.has_objects and remove_shared_images(dataset, sample).has_objects
    return sample if is_usable else None
