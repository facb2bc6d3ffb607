"""The command line: a thin layer over the public functions. Each verb imports its dependencies lazily.

This module imports only the standard library, so that Ctrl-C is handled while the others are imported.
"""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

_INTERRUPTED_STATUS = 130


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return its exit status."""
    try:
        from kindof.cli.application import dispatch_command

        return dispatch_command(arguments)
    except (KeyboardInterrupt, Exception) as error:
        if _is_interrupt(error):
            return _INTERRUPTED_STATUS
        raise


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    original_handler = signal.getsignal(signal.SIGINT)
    # Before and after the command there is nothing to clean up, and an exception would print a traceback.
    exit_handler = signal.SIG_IGN if original_handler == signal.SIG_IGN else _exit_immediately
    signal.signal(signal.SIGINT, exit_handler)
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may not cover a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    import_module("kindof.cli.application")
    signal.signal(signal.SIGINT, original_handler)
    status = run_command()
    signal.signal(signal.SIGINT, exit_handler)
    sys.exit(status)


def _exit_immediately(*_: object) -> None:
    os._exit(_INTERRUPTED_STATUS)


def _is_interrupt(error: BaseException | None) -> bool:
    """Return whether Ctrl-C caused `error`. An interrupted import can raise another exception type."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__context__))


def _replace_closed_streams() -> None:
    """Open the null device for each closed standard stream, so that no output file gets its descriptor."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8", errors="backslashreplace"))
