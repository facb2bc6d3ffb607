"""Synthetic LVIS data."""

from kindof.benchmarking.lvis import select_known_classes
from support.samples import make_shape_images, write_files

BOX_A, BOX_B, BOX_C = ((x, 0, x + 20, 20) for x in (0, 25, 50))
SYNSETS = {
    "dog": "dog.n.01",
    "necktie": "necktie.n.01",
    "kitten": "kitten.n.01",
    "bat_(animal)": "bat.n.01",
    "pigeon": "pigeon.n.01",
    "wagon": "wagon.n.01",
}
CLASS_IDS = {name: number for number, name in enumerate(SYNSETS, 1)}
KNOWN = select_known_classes(list(SYNSETS))
UNKNOWN = [name for name in SYNSETS if name not in KNOWN]
TRAIN_FILE = "lvis/lvis_v1_train.json"


def make_lvis_json(*images):
    """Return LVIS v1 JSON. An image is (directory, id, objects, negative classes, non-exhaustive classes)."""
    return {
        "annotations": [
            {"image_id": image_id, "category_id": CLASS_IDS[name], "bbox": [x, y, right - x, bottom - y]}
            for _, image_id, objects, *_ in images
            for name, (x, y, right, bottom) in objects
        ],
        "images": [
            {
                "id": image_id,
                "width": 160,
                "height": 120,
                "coco_url": f"http://images.cocodataset.org/{directory}/{image_id:012}.jpg",
                "neg_category_ids": [CLASS_IDS[name] for name in absent],
                "not_exhaustive_category_ids": [CLASS_IDS[name] for name in non_exhaustive],
            }
            for directory, image_id, _, absent, non_exhaustive in images
        ],
        "categories": [
            {"id": CLASS_IDS[name], "name": name, "synset": sense} for name, sense in SYNSETS.items()
        ],
    }


def make_image_files(*images):
    return {f"coco/{directory}/{image_id:012}.jpg": (160, 120) for directory, image_id, *_ in images}


def write_lvis_layout(root):
    """Write the extracted layout of LVIS v1 and COCO, in which some validation images are in train2017."""
    splits = {"train": [], "val": []}
    colors = [(220, 30, 30), (30, 30, 220), (30, 200, 30), (230, 220, 30), (20, 20, 20), (250, 250, 250)]
    for image_id, (image, objects) in enumerate(
        make_shape_images(60, 0, dict(zip(SYNSETS, colors, strict=True)))
    ):
        directory = "train2017" if image_id < 50 else "val2017"
        (root / "coco" / directory).mkdir(parents=True, exist_ok=True)
        image.save(root / f"coco/{directory}/{image_id:012}.jpg")
        absent = [name for name in SYNSETS if name not in dict(objects)][image_id % 2 :: 2]
        splits["train" if image_id < 44 else "val"].append((directory, image_id, objects, absent, []))
    files = {f"lvis/lvis_v1_{split}.json": make_lvis_json(*images) for split, images in splits.items()}
    return write_files(
        root, files | {"lvis/lvis_v1_image_info_test_dev.json": make_lvis_json() | {"file_name": ""}}
    )
