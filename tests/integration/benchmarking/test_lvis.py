import json
from functools import partial

import pytest
from support.lvis import (
    KNOWN,
    write_lvis_layout,
)
from support.recipes import NARROW_DECODER
from support.samples import write_files

import kindof
from kindof import KindofError, training
from kindof.benchmarking import benchmark, scoring
from kindof.cli import run_command
from kindof.config import ModelSpec


@pytest.fixture
def lvis_directory(tmp_path):
    return write_lvis_layout(tmp_path / "data")


def test_lvis_benchmark_trains_reports_and_resumes(
    lvis_directory, tiny_train_options, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(kindof.Detector, "load", partial(kindof.Detector.load, compiled=False))
    recipe = {"epochs": 6, "refiner_epochs": 1, "head_epochs": 12, "head_learning_rate": 0.005}
    recipe |= NARROW_DECODER | {"training": {"min_refiner_steps": 30}}
    write_files(tmp_path, {"quick.yaml": recipe | {"mosaics": {2: 1}, "queries": 64, "hidden": 64}})
    out = tmp_path / "out"
    options = tiny_train_options | {"recipe": tmp_path / "quick.yaml"}
    summary = benchmark("lvis", lvis_directory, out, depths=[3], **options)
    (result,) = summary.results
    ap = {row["name"]: row["ap"] for row in result.evaluation["per_class"] if row["known"]}
    assert list(ap) == ModelSpec.load(out / "seed-0/depth-3").classes == KNOWN
    assert result.metrics["map"] > 70
    assert result.metrics["map_coco"] == pytest.approx((ap["dog"] + ap["necktie"]) / 2)
    written = json.loads((out / "results.json").read_text())
    assert written["depths"]["3"]["unknown_recall"]["mean"] == result.evaluation["unknown_recall"]
    lines = (out / "results.md").read_text().splitlines()
    assert lines[0] == (
        f"**LVIS on lvis/lvis_v1_val (16 images), strict track,"
        f" strict recipe on {tiny_train_options['backbone']}, standard protocol, namer off, seed 0**"
    )
    assert lines[2] == "|  | mAP | mAP-COCO | U-Recall | HAcc |"
    assert lines[4].startswith(f"| Depth 3 | {result.metrics['map']:.1f} [")

    def interrupt_training(images, directory, taxonomy, **_):
        tree = kindof.Taxonomy.load(taxonomy)
        assert (directory, tree.path("kitten")) == (out / "seed-0/depth-5", ("animal", "kitten"))
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "train", interrupt_training)
    monkeypatch.setattr(
        scoring, "evaluate_detectors", lambda *_, **__: pytest.fail("the stored result was not reused")
    )
    with pytest.raises(KeyboardInterrupt):  # only the missing depth is trained
        benchmark("lvis", lvis_directory, out, **options)
    flags = [f"--{name}={value}" for name, value in (options | {"data": lvis_directory, "out": out}).items()]
    assert run_command(["benchmark", "lvis", "--depths", "3", *flags]) == 0
    assert "mAP-COCO" in capsys.readouterr().out
    with pytest.raises(KindofError, match="differs in its size"):
        benchmark("lvis", lvis_directory, out, **options | {"size": 126})
