"""What a fresh process imports, and how it detects the CPU's capabilities."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from kindof import Detector


@pytest.mark.skipif(sys.platform != "linux", reason="reads the CPU's flags from /proc")
@pytest.mark.parametrize("instruction_set", ["AVX2", "ALL"])
def test_int8_is_used_only_without_saturation(instruction_set):
    expected = instruction_set == "ALL" and "vnni" in Path("/proc/cpuinfo").read_text()
    code = "from kindof.runtime.openvino_cpu import has_int8; print(has_int8())"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instruction_set}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == f"{expected}\n"
    )


def test_cached_predict_imports_no_pytorch_and_opens_no_socket(shapes_model, tmp_path):
    Detector.load(shapes_model, device="cpu")  # fills the cache
    Image.new("RGB", (160, 120)).save(tmp_path / "a.png")
    script = f"""
import sys
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
from kindof.cli import run_command
assert run_command(["predict", "a.png", "--model", {str(shapes_model)!r}, "--device=cpu", "--out=out"]) == 0
assert not sockets
assert not [name for name in sys.modules if name.split(".")[0] in ("torch", "openvino_telemetry")]
"""
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {
        "HOME": str(tmp_path)
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "out"]  # no telemetry consent file


def test_help_imports_no_large_dependency():
    code = "import sys; from kindof.cli import run_command; run_command(['--help']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "cyclopts" in modules
    assert not {"numpy", "pydantic", "torch", "fastapi", "PIL"} & set(modules)
