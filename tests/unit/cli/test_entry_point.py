"""Interrupts and closed standard streams."""

import os
import subprocess
import sys

import pytest

from kindof.cli import application, run_command

INTERRUPT_AT_FIRST_DEPENDENCY = """
import signal, sys
def interrupt(event, details):
    if event == "import" and details[0] in ("cyclopts", "numpy", "rich"):
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
from kindof.cli import main
main()
"""
INSPECT_STREAMS = """
import sys
from kindof.cli import application, main
application.app = lambda *_, **__: sys.stdout.isatty() or sys.stdout.fileno() != 1
main()
"""


def test_interrupt_during_imports_prints_no_traceback():
    process = subprocess.run([sys.executable, "-c", INTERRUPT_AT_FIRST_DEPENDENCY], capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")


def test_interrupt_that_an_import_wraps_is_recognized(monkeypatch):
    def raise_wrapped_interrupt(*_, **__):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            raise ImportError from interrupt

    monkeypatch.setattr(application, "app", raise_wrapped_interrupt)
    assert run_command([]) == 130


@pytest.mark.skipif(os.name != "posix", reason="closes a descriptor after fork")
def test_command_runs_with_closed_standard_output():
    command = [sys.executable, "-c", INSPECT_STREAMS]
    process = subprocess.run(command, stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert (process.returncode, process.stderr) == (0, b"")


def test_buffered_output_to_a_closed_pipe_is_discarded(monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    monkeypatch.setattr(application, "app", lambda *_, **__: print("text"))
    with os.fdopen(write_end, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        assert run_command([]) == 1


def test_memory_error_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(application, "app", lambda *_, **__: bytearray(sys.maxsize // 2))
    assert run_command([]) == 1
    assert capsys.readouterr().err.startswith("kindof: out of memory")


def test_usage_error_omits_a_stream_secret(capsys):
    assert run_command(["rtsp://me:secret@cam.invalid/secret"]) == 2
    assert "secret" not in capsys.readouterr().err
