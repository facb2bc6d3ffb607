"""CLI commands in child processes, with injected kills and file size limits, and with the network blocked.

The children are forked from a server that has imported `PRELOADED_MODULES`, so they start quickly.
"""

import errno
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FORK_CONTEXT = multiprocessing.get_context("forkserver") if os.name == "posix" else None
# The fork server ignores a module that it cannot import, so a test checks that these exist.
PRELOADED_MODULES = [
    "kindof.benchmarking",
    "kindof.cli.application",
    "kindof.discovery",
    "kindof.exporting.onnx_graph",
    "kindof.prediction",
    "kindof.training",
    "torch._dynamo",
    "transformers.models.dinov2.modeling_dinov2",
]
_NETWORK_EVENTS = {
    "socket.connect",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "socket.gethostbyaddr",
    "socket.getnameinfo",
    "socket.sendto",
    "socket.sendmsg",
}
_WRITE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "sqlite3.connect"}


class CommandResult(NamedTuple):
    exit_code: int
    output: str
    write_count: int
    """The number of file system modifications attempted under the working directory."""
    connections: list[str]
    """The attempted network calls. Each is blocked before it is made."""


class ForkedCommand:
    """A running `kindof <command_line>`.

    Args:
        command_line: The arguments, separated by spaces.
        working_directory: The child's working directory.
        kill_at: The index of the file system modification before which the child gets SIGKILL.
        max_file_bytes: The child's file size limit.
        setup: A picklable function that the child calls first.
        cache_directory: `KINDOF_CACHE`, relative to `working_directory`.
    """

    def __init__(
        self,
        command_line,
        working_directory,
        *,
        kill_at=None,
        max_file_bytes=None,
        setup=None,
        cache_directory="cache",
    ):
        self._logs = tempfile.TemporaryDirectory()
        directories = working_directory, cache_directory, Path(self._logs.name)
        self._process = FORK_CONTEXT.Process(
            target=_run_child, args=(command_line.split(), *directories, kill_at, max_file_bytes, setup)
        )
        self._process.start()

    def wait(self):
        self._process.join(400)
        self._process.kill()
        with self._logs as log_directory:
            output = Path(log_directory, "output").read_text()
            events = Path(log_directory, "events").read_text().splitlines()
        connections = [event for event in events if event]  # a blank line records a write
        return CommandResult(self._process.exitcode, output, len(events) - len(connections), connections)


def run_command(command_line, working_directory, **options):
    """Run a `ForkedCommand` to completion, and return its `CommandResult`."""
    return ForkedCommand(command_line, working_directory, **options).wait()


def _shorten_training():
    """Train for a few steps, with a checkpoint after each."""
    from kindof.training import trainer
    from support.training import shorten_training

    shorten_training(setattr)
    for name in ("CHECKPOINT_INTERVAL_SECONDS", "CHECKPOINT_TIME_RATIO"):
        assert hasattr(trainer, name)
        setattr(trainer, name, 0)


def _run_child(arguments, working_directory, cache_directory, log_directory, kill_at, max_file_bytes, setup):
    import resource

    from kindof import cli

    gc.freeze()  # otherwise each collection copies every inherited page
    os.chdir(working_directory)
    os.environ["KINDOF_CACHE"] = str(Path(cache_directory).absolute())
    output = os.open(log_directory / "output", os.O_WRONLY | os.O_CREAT)
    events = os.open(log_directory / "events", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _shorten_training()
    if setup:
        setup()
    root = Path.cwd()
    write_count = 0

    def handle_audit_event(event, details):
        nonlocal write_count
        if event in _NETWORK_EVENTS:
            os.write(events, f"{event} {details}\n".encode())
            time.sleep = lambda _: None  # skips the backoff between retries
            raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
        is_write = event in _WRITE_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and isinstance(details[0], str | Path) and (root / details[0]).is_relative_to(root):
            if write_count == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            write_count += 1
            os.write(events, b"\n")

    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.addaudithook(handle_audit_event)
    sys.exit(cli.run_command(arguments))
