import pytest
from support.lvis import BOX_A, BOX_B, make_image_files, make_lvis_json
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource
from kindof.taxonomy import normalize_name


@pytest.mark.parametrize("annotation_directory", ["lvis", "coco", "coco/annotations"])
def test_image_is_resolved_by_url_and_has_exhaustive_classes(tmp_path, annotation_directory):
    image = ("train2017", 9, [("dog", BOX_A), ("kitten", BOX_B)], ["bat_(animal)"], ["kitten"])
    write_files(
        tmp_path,
        {f"{annotation_directory}/lvis_v1_val.json": make_lvis_json(image), **make_image_files(image)},
    )
    dataset = DataSource(tmp_path / annotation_directory / "lvis_v1_val.json").read_split("val")
    (only_sample,) = dataset.samples
    assert only_sample.path == tmp_path / "coco/train2017/000000000009.jpg"
    assert only_sample.exhaustive_classes == {"dog", normalize_name("bat_(animal)")}
    assert dataset.senses["necktie"] == ["necktie.n.01"]


def test_image_without_file_name_or_url_is_rejected(tmp_path):
    content = make_lvis_json(("val2017", 9, [("dog", BOX_A)], [], []))
    del content["images"][0]["coco_url"]
    with pytest.raises(KindofError, match="image 9 has no file_name; give it one, or a coco_url"):
        DataSource(write_files(tmp_path, {"val.json": content})).read_split("val")
