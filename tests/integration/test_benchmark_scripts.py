"""The benchmarks use private interfaces, so a change to those can break them."""

import importlib
import pkgutil

import pytest
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from support.training import shorten_training

import benchmarks
from benchmarks.accuracy import ablation


@pytest.mark.parametrize(
    "name", [item.name for item in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_benchmark_can_be_imported(name):
    importlib.import_module(name)


def test_ablation_prints_row_for_every_head(tmp_path, shapes_data, tiny_backbone, monkeypatch, capsys):
    shorten_training(monkeypatch.setattr)
    colors = CLASS_COLORS | {"green": (30, 200, 30)}
    write_coco(tmp_path / "train", make_shape_images(8, 8, colors), colors)
    ablation.main(
        shapes_data, tmp_path, images=8, epochs=1, heads_only=True, backbone=str(tiny_backbone), size=112
    )
    row_names = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert row_names == ["no mining", "detector", *ablation.HEAD_VARIANTS]
