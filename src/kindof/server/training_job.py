"""The subprocess of a training job: learn a review, compare the two models and publish the new one."""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kindof.data import Dataset, DataSource, InMemoryDataset
from kindof.discovery.review.comparison import ClassChange, Effect, compare_models
from kindof.errors import KindofError
from kindof.evaluation.retention import ForgettingError, ModelCheck
from kindof.server.model_registry import DetectorOptions, list_lesson_directories
from kindof.system.extras import require_train_extra
from kindof.system.filesystem import hold_lock
from kindof.system.progress import log, redirect_progress, track_progress

REPORT_FILE = "lesson.json"
_MAX_REPORT_EXAMPLES = 6
_STDIN_DESCRIPTOR = 0
_NICE_INCREMENT = 10  # HTTP requests have priority

JobState = Literal["idle", "running", "done", "failed"]


class AliasedModel(BaseModel):
    """A model whose aliases are its JSON keys, and whose constructor also accepts the field names."""

    model_config = ConfigDict(populate_by_name=True)


class PlannedClass(BaseModel):
    name: str
    effect: Effect
    boxes: int
    digest: str = Field(description="Changes whenever its boxes do.")


class JobRequest(BaseModel):
    groups_path: Path
    run_id: str
    plan: list[PlannedClass]
    max_loss: float | None
    model_directory: Path
    output_directory: Path
    options: DetectorOptions


class StageProgress(BaseModel):
    name: str
    done: int = 0
    total: int = 0


class JobProgress(AliasedModel):
    state: JobState = "idle"
    stages: list[StageProgress] = []
    error_message: Annotated[str | None, Field(alias="problem")] = None
    lesson: int | None = None  # the new model's number, once it is written
    plan: list[PlannedClass] = Field(default=[], description="The review as it was when the job started.")
    stopped: bool = Field(default=False, description="Whether a client stopped the job while it was running.")
    checks: list[ModelCheck] = Field(default=[], description="If the job failed because old classes lost AP.")


class ExampleComparison(AliasedModel):
    image_id: Annotated[int, Field(alias="photograph")]
    before: dict[str, Any]
    after: dict[str, Any]


class JobReport(AliasedModel):
    """The comparison of the new model with the original, stored in the new model's directory."""

    run: str
    changes: list[ClassChange]
    other_count: Annotated[int, Field(alias="others")]
    retained_other_count: Annotated[int, Field(alias="others_kept")]
    image_count: Annotated[int, Field(alias="photographs")]
    examples: list[ExampleComparison]
    warnings: list[str]
    plan: list[PlannedClass] = Field(default=[], description="The review as it was learned.")
    checks: list[ModelCheck] = Field(default=[], description="Each class's AP at IoU 0.5, before and after.")


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates of an undecodable file name in `text`, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def _run_job(job: JobRequest, send_progress: Callable[..., None]) -> None:
    """Run `job` in a staging directory, and rename that to `lesson-N`."""
    warnings = BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    source = DataSource(job.groups_path)
    dataset = source.read_split(source.splits[0])
    send_progress()  # the server keeps the review locked until this first message
    stages: dict[str, StageProgress] = {}

    def update_stage(name: str, done: int, total: int) -> None:
        stages[name] = StageProgress(name=name, done=done, total=total)
        send_progress(stages=list(stages.values()))

    root = job.output_directory
    root.mkdir(parents=True, exist_ok=True)
    conflict_message = f"another server is training into {root}; wait until it finishes"
    with hold_lock(root / ".lock", conflict_message), redirect_progress(update_stage):
        staging_directory = root / ".unfinished"
        shutil.rmtree(staging_directory, ignore_errors=True)
        report = _learn_and_compare(job, dataset, staging_directory)
        report.warnings = [replace_surrogates(record.getMessage()) for record in warnings.buffer]
        (staging_directory / REPORT_FILE).write_text(report.model_dump_json(by_alias=True), encoding="utf-8")
        number = max(list_lesson_directories(root), default=0) + 1
        # Sent before the rename, so that a kill cannot leave a model that the server does not know of.
        send_progress(stages=list(stages.values()), lesson=number)
        staging_directory.rename(root / f"lesson-{number}")


def _learn_and_compare(job: JobRequest, dataset: Dataset, directory: Path) -> JobReport:
    options: dict[str, Any] = {name: getattr(job.options, name) for name in ("device", "head", "threads")}
    if job.max_loss is not None:
        options["max_loss"] = job.max_loss
    with require_train_extra("learning"):
        from kindof.training import learn  # the server process does not import PyTorch

    result = learn(
        InMemoryDataset(dataset), directory, model=job.model_directory, split=dataset.split, **options
    )
    # Loading also compiles the new model into the cache, from which the server loads it.
    models = track_progress([job.model_directory, directory], "Loading the models", 2)
    comparison = compare_models(dataset.samples, *map(job.options.load_detector, models))
    examples = [
        ExampleComparison(
            image_id=int(sample.id or 0),
            before=before.to_dict() | {"image": None},
            after=after.to_dict() | {"image": None},
        )
        for sample, before, after in comparison.images[:_MAX_REPORT_EXAMPLES]
    ]
    return JobReport(
        run=job.run_id,
        changes=comparison.changes,
        other_count=comparison.other_count,
        retained_other_count=comparison.retained_other_count,
        image_count=len(comparison.images),
        examples=examples,
        warnings=[],
        plan=job.plan,
        checks=result.checks,
    )


def _detach_standard_input() -> int:
    """Replace standard input with the null device, and return a new descriptor of the original pipe.

    On Windows, a native module that inspects standard input while it loads deadlocks with a pending read.
    """
    pipe_descriptor = os.dup(_STDIN_DESCRIPTOR)
    with Path(os.devnull).open("rb") as null_file:
        os.dup2(null_file.fileno(), _STDIN_DESCRIPTOR)
    return pipe_descriptor


def _exit_with_parent(pipe_descriptor: int) -> None:
    """Exit when the pipe from the server closes, which happens however the server terminates."""
    os.read(pipe_descriptor, 1)
    os._exit(1)


def main() -> None:
    """Read a `JobRequest` from standard input, and write `JobProgress` to standard output as JSON lines."""
    job = JobRequest.model_validate_json(sys.stdin.buffer.readline())
    # Reserve standard output for progress, and redirect what libraries print to standard error.
    progress_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if hasattr(os, "nice"):
        os.nice(_NICE_INCREMENT)
    threading.Thread(target=_exit_with_parent, args=[_detach_standard_input()], daemon=True).start()

    def send_progress(state: JobState = "running", **fields: Any) -> None:
        print(JobProgress(state=state, **fields).model_dump_json(), file=progress_pipe, flush=True)

    try:
        _run_job(job, send_progress)
    except (KindofError, OSError) as error:
        checks = error.checks if isinstance(error, ForgettingError) else []
        send_progress(state="failed", error_message=replace_surrogates(str(error)), checks=checks)
