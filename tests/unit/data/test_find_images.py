import pytest
from support.samples import write_files

from kindof import KindofError
from kindof.data import find_images


def test_directories_are_searched_recursively_without_ignored_files(tmp_path):
    images = ["a/x.JPG", "b/x.JPG", "café [1]/my photo.png"]
    ignored_files = [".DS_Store", "a/._x.JPG", "__MACOSX/y.jpg", "a/@eaDir/x.JPG/thumbnail.jpg", "notes.txt"]
    write_files(tmp_path, dict.fromkeys(images, (4, 4)) | dict.fromkeys(ignored_files, "x"))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in images]
    assert find_images(tmp_path / "café [1]") == [tmp_path / images[2]]
    assert find_images([f"{tmp_path}/*/x.*", tmp_path / "a/x.JPG"]) == [tmp_path / n for n in images[:2]]


def test_glob_skips_ignored_files_and_accepts_brackets_in_its_root(tmp_path):
    names = ["set [1]/a/x.jpg", "set [1]/__MACOSX/a/x.jpg", "set [1]/a/.hidden/x.jpg"]
    write_files(tmp_path, dict.fromkeys(names, (4, 4)))
    for pattern in ("**/*.jpg", "**", "*", "set [1]/**/x.jpg"):
        assert find_images(tmp_path / pattern) == [tmp_path / names[0]], pattern
    assert find_images(tmp_path / "*/a/.hidden/*") == [tmp_path / names[2]]


def test_source_without_images_is_rejected(tmp_path):
    with pytest.raises(KindofError, match="no images"):
        find_images(tmp_path)
    with pytest.raises(KindofError, match="no such file"):
        find_images(tmp_path / "*.jpg")
