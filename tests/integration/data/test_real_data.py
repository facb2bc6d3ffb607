import pytest

from kindof.data import DataSource


@pytest.mark.parametrize(
    ("name", "split", "image_count", "class_count"),
    [("voc", "test", 500, 20), ("coco", "test", 700, 80), ("bccd", "train", 205, 3)],
)
def test_real_data_set_is_read_completely(real_data_directory, name, split, image_count, class_count):
    dataset = DataSource(real_data_directory / name).read_split(split)
    assert (len(dataset.samples), len(dataset.classes), dataset.errors) == (image_count, class_count, [])
