"""Small data sets in the layouts that labelling tools export."""

import json

from tests.data.writers import (
    encode_image,
    make_coco_content,
    make_noise_image,
    make_object_xml,
    write_file,
)

YOLO_ROW = "0 0.5 0.5 0.2 0.2\n"
JPEG_BYTES = encode_image(make_noise_image(40, 60))
VOC_XML = (
    f"<annotation><size><width>60</width><height>40</height></size>{make_object_xml()}</annotation>"
)
YOLO_TEXT = "0 0.333333 0.3125 0.333333 0.375\n"
COCO_JSON = json.dumps(make_coco_content({}))
ROBOFLOW_YAML = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['cat']"


def expand_splits(splits, files):
    return {path.format(split): text for split in splits.split() for path, text in files.items()}


# For each export: the expected split names, and the files.
EXPORTS = {
    "labelImg VOC": ("", {"a.jpg": JPEG_BYTES, "a.xml": VOC_XML, "classes.txt": "cat"}),
    "labelImg VOC, separate directories": (
        "",
        {"photos/a.jpg": JPEG_BYTES, "saved/a.xml": VOC_XML},
    ),
    "labelImg YOLO": ("", {"a.JPG": JPEG_BYTES, "a.txt": YOLO_TEXT, "classes.txt": "cat"}),
    "labelImg YOLO, separate directories": (
        "",
        {"photos/a.jpg": JPEG_BYTES, "saved/a.txt": YOLO_TEXT, "saved/classes.txt": "cat"},
    ),
    "Label Studio YOLO": (
        "",
        {
            "images/a.jpg": JPEG_BYTES,
            "labels/a.txt": YOLO_TEXT,
            "classes.txt": "cat",
            "notes.json": "{}",
        },
    ),
    "CVAT VOC": (
        "default",
        {
            "JPEGImages/a.jpg": JPEG_BYTES,
            "Annotations/a.xml": VOC_XML,
            "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:128,0,0::",
            "ImageSets/Main/cat_default.txt": "a  1\n",
            "SegmentationObject/a.png": encode_image(make_noise_image(40, 60), "PNG"),
        }
        | expand_splits("Action Layout Main Segmentation", {"ImageSets/{}/default.txt": "a\n"}),
    ),
    "CVAT COCO": (
        "default",
        {"annotations/instances_default.json": COCO_JSON, "images/a.jpg": JPEG_BYTES},
    ),
    "CVAT COCO, by subset": (
        "Train default",
        expand_splits(
            "Train default",
            {"annotations/instances_{}.json": COCO_JSON, "images/{}/a.jpg": JPEG_BYTES},
        ),
    ),
    "CVAT YOLO": (
        "train",
        {
            "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = b/",
            "obj.names": "cat\n",
            "train.txt": "data/obj_train_data/a.jpg\n",
            "obj_train_data/a.jpg": JPEG_BYTES,
            "obj_train_data/a.txt": YOLO_TEXT,
        },
    ),
    "CVAT Ultralytics": (
        "Validation train",
        {
            "data.yaml": "Validation: Validation.txt\nnames:\n  0: cat\npath: .\ntrain: train.txt",
            "train.txt": "data/images/train/a.jpg\r\n\r\n",
            "Validation.txt": "./images/Validation/a.jpg",
        }
        | expand_splits(
            "train Validation", {"images/{}/a.jpg": JPEG_BYTES, "labels/{}/a.txt": YOLO_TEXT}
        ),
    ),
    "Roboflow VOC": (
        "test train valid",
        expand_splits(
            "train valid test",
            {"{}/a.jpg": JPEG_BYTES, "{}/a.xml": VOC_XML, "README.roboflow.txt": "x"},
        ),
    ),
    "Roboflow COCO": (
        "train valid",
        expand_splits(
            "train valid", {"{}/a.jpg": JPEG_BYTES, "{}/_annotations.coco.json": COCO_JSON}
        ),
    ),
    "Roboflow YOLO": (
        "train val",
        expand_splits("train valid", {"{}/images/a.jpg": JPEG_BYTES, "{}/labels/a.txt": YOLO_TEXT})
        | {"data.yaml": ROBOFLOW_YAML},
    ),
    "Roboflow Darknet": (
        "train valid",
        expand_splits(
            "train valid",
            {"{}/a.jpg": JPEG_BYTES, "{}/a.txt": YOLO_TEXT, "{}/_darknet.labels": "cat"},
        ),
    ),
    "Ultralytics, moved and with unlabelled tests": (
        "train val",
        expand_splits("train val", {"images/{}/a.jpg": JPEG_BYTES, "labels/{}/a.txt": YOLO_TEXT})
        | {
            "images/test/a.jpg": JPEG_BYTES,
            "pets.yaml": "path: ../datasets/pets\ntrain: [images/train]\n"
            "val: C:\\pets\\images\\val\ntest: images/test\nnames: {0: cat}",
            "hyp.yaml": "lr0: 0.01",
        },
    ),
    "VOC, parallel directories": (
        "train val",
        expand_splits(
            "train val", {"images/{}/a.jpg": JPEG_BYTES, "annotations/{}/a.xml": VOC_XML}
        ),
    ),
    "COCO, non-standard name": ("labels", {"labels.json": COCO_JSON, "images/a.jpg": JPEG_BYTES}),
}


def write_export(root, name):
    for path, content in EXPORTS[name][1].items():
        write_file(root / path, content)
    return root


def write_split(root, layout, split, images):
    """Write ``images``, which maps file stems to the seeds of their pixels."""
    image_directory, label_directory = {
        "voc directories": (split, split),
        "voc subdirectories": (f"JPEGImages/{split}", f"Annotations/{split}"),
        "voc lists": (f"JPEGImages/{split}", f"Annotations/{split}"),
        "coco": (f"images/{split}", None),
        "yolo directories": (f"images/{split}", f"labels/{split}"),
        "yolo lists": (f"obj_{split}_data", f"obj_{split}_data"),
    }[layout]
    xml = f"<annotation>{make_object_xml()}</annotation>"
    for stem, seed in images.items():
        write_file(
            root / image_directory / f"{stem}.png",
            encode_image(make_noise_image(40, 60, seed), "PNG"),
        )
        if label_directory:
            suffix, content = (".xml", xml) if layout.startswith("voc") else (".txt", YOLO_ROW)
            write_file(root / label_directory / f"{stem}{suffix}", content)
    if layout == "voc lists":
        write_file(root / f"ImageSets/Main/{split}.txt", "".join(f"{split}/{s}\n" for s in images))
    if layout == "coco":
        content = {
            "images": [{"id": n, "file_name": f"{stem}.png"} for n, stem in enumerate(images)],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [
                {"image_id": n, "category_id": 1, "bbox": [9, 9, 9, 9]} for n in range(len(images))
            ],
        }
        write_file(root / f"annotations/instances_{split}.json", json.dumps(content))
    if layout.startswith("yolo"):
        write_file(root / "obj.names", "cat\n")
    if layout == "yolo lists":
        write_file(
            root / f"{split}.txt", "".join(f"data/{image_directory}/{s}.png\n" for s in images)
        )
        with (root / "obj.data").open("a") as file:
            file.write(f"names = data/obj.names\n{split} = data/{split}.txt\n")
