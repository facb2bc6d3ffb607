import pytest
from support.samples import write_files

from kindof.data import DataSource

STEMS = ("a", "b", "c")
IMAGES = {f"images/{stem}.jpg": (40, 30) for stem in STEMS}
COCO = {
    "annotations.json": {
        "images": [
            {"id": n, "file_name": f"{s}.jpg", "width": 40, "height": 30} for n, s in enumerate("abc")
        ],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in range(3)],
        "categories": [{"id": 1, "name": "cat"}],
    }
}
YOLO = {f"labels/{stem}.txt": "0 0.5 0.5 0.2 0.2" for stem in STEMS}
YOLO["data.yaml"] = "train: images\nval: images\nnames: [cat]"


@pytest.mark.parametrize("labels", [COCO, YOLO], ids=["coco", "yolo"])
def test_listed_test_images_are_a_split_and_leave_the_training_split(labels, tmp_path):
    source = DataSource(write_files(tmp_path, IMAGES | labels | {"ImageSets/Main/test.txt": "c\n"}))
    for split, expected in ((source.get_training_split(), ["a", "b"]), (source.get_test_split(), ["c"])):
        assert [sample.path.stem for sample in source.read_split(split).samples] == expected
