"""Model downloads, against a mocked Hugging Face client."""

import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers
from support.samples import write_files

from kindof import KindofError
from kindof.model.files import find_model
from kindof.system import hub


def test_interrupted_download_is_completed_and_then_cached(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--a--b/snapshots/1"
    calls = []

    def download_snapshot(_, allow_patterns):
        calls.append(allow_patterns)
        if len(calls) == 1:
            write_files(snapshot, {allow_patterns[0]: ""})
            raise ConnectionError
        return write_files(snapshot, dict.fromkeys(allow_patterns, ""))

    def download_file(_, file_name, revision):
        return write_files(snapshot, {file_name: ""}) / file_name

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(hub, "hf_hub_download", download_file)
    with pytest.raises(KindofError, match="cannot be downloaded"):
        find_model("a/b")
    assert find_model("a/b") == find_model("a/b") == snapshot
    assert len(calls) == 2
    assert (snapshot / "memory.safetensors").exists()


def test_requests_have_no_telemetry():
    assert constants.HF_HUB_DISABLE_TELEMETRY
    assert "torch" not in build_hf_headers(token=False)["user-agent"]


def test_timeout_above_the_poll_limit_still_connects():
    code = "from kindof.system import hub; hub.hf_hub_download('a/b', 'config.json')"
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}",
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        server.settimeout(30)
        with subprocess.Popen([sys.executable, "-c", code], env=os.environ | environment) as process:
            try:
                connection, _ = server.accept()
                with connection:
                    assert connection.recv(4) == b"HEAD"
            finally:
                process.kill()
