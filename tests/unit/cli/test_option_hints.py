"""The options of other detectors get a hint that names kindof's."""

import pytest

from kindof.cli import run_command


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("predict a.jpg --conf 0.3", "--conf. Use --threshold."),
        ("predict --conf=0.3 a.jpg", "--conf. Use --threshold."),
        ("predict a.jpg --imgsz 640", "--imgsz. Use --size."),
        ("train data --out model --imgsz 640", "--imgsz. Use --size."),
        ("train data --out model --conf 0.3", "See --help."),
    ],
)
def test_unknown_option_names_its_equivalent(line, expected_message, capsys):
    assert run_command(line.split()) == 2
    assert expected_message in capsys.readouterr().err


def test_discover_passes_threads_to_the_detector(tmp_path, capsys):
    (tmp_path / "a.jpg").touch()
    assert run_command(["discover", str(tmp_path), "--out", str(tmp_path / "out"), "--threads", "0"]) == 1
    assert "--threads must be 1 or more" in capsys.readouterr().err
