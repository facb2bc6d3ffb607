import signal
import subprocess
import sys

import pytest
from support.discovery import create_detector, list_group_sizes, write_collection
from support.paths import TESTS_DIRECTORY

import kindof

SCRIPT = """
import os, signal, sys, kindof
from kindof.discovery import store
from support.discovery import FlatColorDetector

def kill_at_eighth_image(index):
    if index == 7:
        os.kill(os.getpid(), signal.SIGKILL)

assert "torch" not in sys.modules
store._COMMIT_INTERVAL_SECONDS = -1
kindof.discover(sys.argv[1], sys.argv[2], model=FlatColorDetector(sys.argv[3], kill_at_eighth_image))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_run_resumes(tmp_path):
    collection = write_collection(tmp_path / "collection")
    detector = create_detector(tmp_path / "model")
    command = [sys.executable, "-c", SCRIPT, collection, tmp_path / "discovery", detector.model_directory]
    assert subprocess.run(command, cwd=TESTS_DIRECTORY).returncode == -signal.SIGKILL
    discovery = kindof.discover(collection, tmp_path / "discovery", model=detector)
    assert list_group_sizes(discovery) == [("animal", 5), ("=food", 3)]
    assert detector.call_count == 3
