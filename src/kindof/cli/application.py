"""The commands, and the conversion of their errors to messages and exit statuses."""

import logging
import os
import re
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from kindof.cli import (
    auditing,
    benchmarking,
    cache,
    discovery,
    evaluation,
    export,
    prediction,
    pretraining,
    serving,
    taxonomy,
    training,
)
from kindof.cli.option_hints import format_usage_error
from kindof.errors import KindofError
from kindof.system import distributed
from kindof.system.extras import require_train_extra
from kindof.system.progress import console, log

app = App(
    name="kindof",
    help="Open-world object detection: find the classes you know, and say what kind the rest are.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
app.command(prediction.run_predict, name="predict")
app.command(training.run_train, name="train")
app.command(discovery.run_discover, name="discover")
app.command(auditing.run_audit, name="audit")
app.command(training.run_learn, name="learn")
app.command(pretraining.run_pretrain, name="pretrain")
app.command(serving.run_serve, name="serve")
app.command(benchmarking.run_benchmark, name="benchmark")
app.command(evaluation.run_eval, name="eval")
app.command(export.run_export, name="export")
app.command(training.run_recipe, name="recipe")
app.command(taxonomy.app)
app.command(cache.app)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def dispatch_command(arguments: Sequence[str] | None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return its exit status."""
    handler = _ConsoleHandler()
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if distributed.is_main_process() else logging.ERROR)
    try:
        with require_train_extra("this command"):
            status = app(arguments, exit_on_error=False, print_error=False) or 0
        sys.stdout.flush()  # otherwise a broken pipe is reported at exit, as an ignored exception
        return status
    except CycloptsError as error:
        message = re.sub(r"(?i)(rtsps?:/+)\S+", r"\1...", format_usage_error(error))  # may have a secret
        return _print_error(message, 2)
    except KindofError as error:
        return _print_error(str(error), 1)
    except MemoryError:
        return _print_error("out of memory; close other programs, or use smaller or fewer images", 1)
    except BrokenPipeError:  # standard output was closed, as by `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


def _print_error(message: str, status: int) -> int:
    console.print(f"kindof: {message}", style="red")
    return status
