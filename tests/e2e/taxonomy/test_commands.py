"""`kindof taxonomy build` and `kindof taxonomy show`."""

import io
import subprocess
import sys

import pytest
from support.samples import make_shape_images, write_coco

from kindof import Taxonomy
from kindof.cli import run_command


def test_show_prints_the_built_taxonomy(tmp_path, capsys):
    output_path = str(tmp_path / "t.yaml")
    build = ["taxonomy", "build", "kite,car,[bold]x,<b>,:cat:", "--out", output_path]
    assert run_command(build) == 0
    assert "kite: kite.n.03, plaything" in capsys.readouterr().err
    assert run_command(["taxonomy", "show", output_path]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ["── car  car.n.01", "── [bold]x", "── <b>", "── :cat:"])
    assert run_command(build) == 1 and "already exists" in capsys.readouterr().err
    assert run_command([*build, "--overwrite"]) == 0


def test_build_reads_classes_from_a_dataset(tmp_path, capsys):
    images = make_shape_images(8, seed=0)
    write_coco(tmp_path / "data/train", images)
    assert (
        run_command(
            ["taxonomy", "build", str(tmp_path / "data"), "--out", str(tmp_path / "t.yaml"), "--no-images"]
        )
        == 0
    )
    assert set(Taxonomy.load(tmp_path / "t.yaml").leaves) >= {
        name for _, objects in images for name, _ in objects
    }
    assert run_command(["taxonomy", "build", str(tmp_path / "typo"), "--out", str(tmp_path / "u.yaml")]) == 1
    assert "no such file or directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stdin_text", "options", "senses"),
    [
        ("9\n2\n", [], ["kite.n.04"]),
        ("\n", [], ["kite.n.03"]),
        ("0\n", [], []),
        ("2\n", ["--yes"], ["kite.n.03"]),
    ],
)
def test_build_prompts_for_ambiguous_senses_in_a_terminal(
    tmp_path, monkeypatch, capsys, stdin_text, options, senses
):
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin_text))
    for stream in sys.stdin, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert run_command(["taxonomy", "build", "kite,blorp", "--out", str(tmp_path / "t.yaml"), *options]) == 0
    assert Taxonomy.load(tmp_path / "t.yaml").senses["kite"] == senses
    assert ("graceful hawks" in capsys.readouterr().err) == (not options)


def test_show_marks_model_classes_without_importing_pytorch():
    code = (
        "import sys, kindof.cli\n"
        "assert kindof.cli.run_command(['taxonomy', 'show', 'voc']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.splitlines()
    assert sum(b"(known)" in line for line in lines) == 20 and any(b"zebra" in line for line in lines)
