import pytest

from rcnn_jax.errors import InputError
from rcnn_jax.stages import open_for_training
from tests.data.writers import (
    add_image,
    encode_image,
    make_noise_image,
    make_object_xml,
    write_file,
)


def write_voc_dataset(root, class_names, **splits):
    """Write a VOC data set with one image per entry of ``class_names``, and ids from 00."""
    for index, name in enumerate(class_names):
        add_image(
            root,
            f"{index:02}",
            make_object_xml(name),
            image=encode_image(make_noise_image(40, 60, index)),
        )
    for split, indices in splits.items():
        write_file(root / "ImageSets/Main" / f"{split}.txt", "".join(f"{i:02}\n" for i in indices))
    return str(root)


def get_ids(dataset):
    return {int(record.id) for record in dataset.records}


def list_class_names(dataset):
    return sorted(dataset.classes[record.truth.labels[0]] for record in dataset.records)


def test_train_and_val_are_used_and_share_their_classes(tmp_path):
    source = write_voc_dataset(
        tmp_path, ["dog", "owl", "cat", "owl", "dog"], train=[0, 1], val=[2, 3], test=[4]
    )
    train, held_out = open_for_training(source)
    assert (get_ids(train), get_ids(held_out)) == ({0, 1}, {2, 3})
    assert train.classes == held_out.classes
    assert (list_class_names(train), list_class_names(held_out)) == (["dog", "owl"], ["cat", "owl"])


@pytest.mark.parametrize("split", [None, "train2k"])
def test_reporting_split_is_neither_trained_on_nor_held_out(tmp_path, split):
    source = write_voc_dataset(tmp_path, ["cat"] * 14, train2k=range(10), val500=range(10, 14))
    train, held_out = open_for_training(source, split)
    assert len(held_out.records) == 2 and not get_ids(train) & get_ids(held_out)
    assert get_ids(train) | get_ids(held_out) == set(range(10))


def test_trainval_trains_on_val(tmp_path):
    source = write_voc_dataset(
        tmp_path, ["cat"] * 10, train=range(4), val=range(4, 10), trainval=range(10)
    )
    assert len(open_for_training(source, "trainval")[0].records) == 8
    assert get_ids(open_for_training(source, "trainval", "val")[0]) == set(range(4))
    with pytest.raises(InputError, match="trainval"):
        open_for_training(source, "val", "trainval")


def test_held_out_set_is_stratified_and_leaves_a_rare_class_for_training(tmp_path):
    train, held_out = open_for_training(
        write_voc_dataset(tmp_path, ["cat"] * 10 + ["dog"] * 9 + ["owl"])
    )
    assert list_class_names(held_out) == ["cat", "cat", "dog", "dog"] and "owl" in list_class_names(
        train
    )


def test_held_out_set_reaches_its_size_with_many_small_classes(tmp_path):
    train, held_out = open_for_training(write_voc_dataset(tmp_path, list("abcdefghij") * 2))
    assert len(held_out.records) == 4 and set(list_class_names(train)) == set("abcdefghij")


def test_tiny_dataset_has_no_held_out_set(tmp_path):
    train, held_out = open_for_training(write_voc_dataset(tmp_path, ["cat"] * 4))
    assert len(train.records) == 4 and held_out is None
