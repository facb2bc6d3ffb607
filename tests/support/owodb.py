"""Synthetic data for a three-task OWODB benchmark."""

import json
import shutil

from support.samples import make_shape_images, write_coco, write_files

CLASS_COLORS = {"cat": (220, 30, 30), "dog": (30, 30, 220), "truck": (30, 200, 30), "kite": (230, 220, 30)}
TASKS = [["cat", "dog"], ["truck"], ["kite"]]
TRAIN_FILE = "coco/train/_annotations.coco.json"


def write_coco_splits(root, train_count=60, test_count=30):
    for seed, (split, count) in enumerate({"train": train_count, "test": test_count}.items()):
        write_coco(root / "coco" / split, make_shape_images(count, seed, CLASS_COLORS), CLASS_COLORS)
    return root


def copy_and_edit(data_directory, destination, edit):
    content = json.loads((shutil.copytree(data_directory, destination) / TRAIN_FILE).read_text())
    edit(content)
    return write_files(destination, {TRAIN_FILE: content})


def write_official_layout(root):
    """The extracted layouts of VOC and COCO, and the image lists. The id 139 occurs in both data sets."""

    def make_voc_files(year, image_id, name, difficult=0):
        box = "<bndbox><xmin>11</xmin><ymin>11</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
        fields = f"<name>{name}</name><difficult>{difficult}</difficult>{box}"
        xml = f"<annotation><object>{fields}</object></annotation>"
        year_directory = f"VOCdevkit/VOC{year}"
        return {
            f"{year_directory}/Annotations/{image_id}.xml": xml,
            f"{year_directory}/JPEGImages/{image_id}.jpg": (64, 48),
        }

    def make_coco_files(split, objects):
        ids = {"cat": 17, "dog": 18, "truck": 8, "kite": 38}
        box = [10.5, 10.5, 9, 9]
        content = {
            "images": [{"id": image_id, "file_name": f"{image_id:012}.jpg"} for image_id in objects],
            "annotations": [
                {"image_id": image_id, "category_id": ids[name], "bbox": box}
                for image_id in objects
                for name in objects[image_id]
            ],
            "categories": [{"id": image_id, "name": name} for name, image_id in ids.items()],
        }
        images = {f"coco/{split}/{image_id:012}.jpg": (64, 48) for image_id in objects}
        return images | {f"coco/annotations/instances_{split}.json": content}

    files = {
        **make_voc_files(2007, "000005", "cat"),
        **make_voc_files(2007, "000139", "cat"),
        **make_voc_files(2007, "000140", "dog", difficult=1),
        **make_voc_files(2012, "2008_000002", "dog"),
        "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "000005\n",
        "VOCdevkit/VOC2007/ImageSets/Main/test.txt": "000139\n000140\n",
        "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt": "2008_000002\n",
        **make_coco_files("train2017", {5: ["truck", "kite", "cat"], 6: ["kite"], 7: ["truck"]}),
        **make_coco_files("val2017", {139: ["dog", "kite"]}),
        "lists/TOWOD/owod_t1_train.txt": "000005\n2008_000002\n",
        "lists/TOWOD/owod_t2_train.txt": "000000000005\n",
        "lists/TOWOD/owod_t3_train.txt": "000000000005\n000000000006\n",
        "lists/TOWOD/owod_all_task_test.txt": "000139\n000000000139\n000140\n000000000139\n",
    }
    return write_files(root, files)
