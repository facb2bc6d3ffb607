import pytest
from support.videos import RedBoxDetector, write_walk_video

from kindof import Detector
from kindof.cli import run_command


@pytest.fixture
def run_predict(tmp_path, monkeypatch, capsys):
    """Return a function that runs `kindof predict` in `tmp_path` and returns exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "load", lambda *_, **__: RedBoxDetector())
    return lambda arguments: (run_command(["predict", *arguments.split()]), *capsys.readouterr())


@pytest.fixture
def walk_video(tmp_path):
    return write_walk_video(tmp_path / "walk.mp4")
