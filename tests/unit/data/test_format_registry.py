"""A data format is one module in `kindof.data.formats` and one entry in `FORMAT_NAMES`."""

import importlib
import pkgutil
import sys

import pytest
from support.samples import write_files

from kindof import KindofError
from kindof.data import DataSource, formats

CSV_FORMAT_SOURCE = """
from kindof.data.dataset import Annotation, RawSample, RawSplit
from kindof.data.layout import DataFormat

def find_splits(index):
    return {file.stem: lambda file=file: read_split(file) for file in index.find_files(".csv")}

def read_split(file):
    image, label, *box = file.read_text().split(",")
    return RawSplit([RawSample(file.parent / image, [Annotation(label, tuple(map(float, box)))])])

FORMAT = DataFormat("CSV rows", find_splits)
"""


@pytest.fixture
def csv_format(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "formats", {"csv_rows.py": CSV_FORMAT_SOURCE})
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(directory)])
    monkeypatch.setattr(formats, "FORMAT_NAMES", (*formats.FORMAT_NAMES, "csv_rows"))
    yield
    sys.modules.pop(f"{formats.__name__}.csv_rows", None)


def test_every_format_module_is_registered():
    names = [module.name for module in pkgutil.iter_modules(formats.__path__)]
    modules = {name: importlib.import_module(f"{formats.__name__}.{name}") for name in names}
    assert {name for name in names if hasattr(modules[name], "FORMAT")} == set(formats.FORMAT_NAMES)


def test_new_format_is_detected_and_validated(csv_format, tmp_path):
    root = write_files(tmp_path / "data", {"train.csv": "a.jpg,dog,5,5,99,20", "a.jpg": (40, 30)})
    source = DataSource(root)
    dataset = source.read_split(source.get_training_split())
    assert (dataset.format, dataset.classes) == ("csv_rows", ["dog"])
    assert dataset.samples[0].boxes.tolist() == [[5, 5, 40, 20]]


def test_new_format_is_listed_in_the_error_message(csv_format, tmp_path):
    with pytest.raises(KindofError, match=r"not a data set.*COCO JSON.*CSV rows"):
        DataSource(write_files(tmp_path / "data", {"a.jpg": (40, 30)}))
