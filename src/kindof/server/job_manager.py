"""Starts a training job's subprocess, monitors its progress and serves the model that it writes."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

from fastapi import HTTPException

from kindof.discovery import Review
from kindof.discovery.review.comparison import get_learning_effect
from kindof.discovery.review.decisions import compute_crops_digest
from kindof.errors import KindofError
from kindof.server.model_registry import ORIGINAL_MODEL, ModelRegistry
from kindof.server.training_job import REPORT_FILE, JobProgress, JobReport, JobRequest, PlannedClass
from kindof.system.progress import log

_JOB_COMMAND = [sys.executable, "-P", "-c", f"from {JobRequest.__module__} import main; main()"]
_START_TIMEOUT_SECONDS = 60


class TrainingJobManager:
    """Runs one training job at a time. Each job starts from the original model and the current review."""

    def __init__(self, registry: ModelRegistry, review: Review) -> None:
        self.progress = JobProgress()
        self._registry = registry
        self._review = review
        self._lock = threading.Lock()
        self._is_stopped = False
        self._job: tuple[subprocess.Popen[bytes], threading.Thread] | None = None

    def build_plan(self) -> list[PlannedClass]:
        """Return the classes that a job would learn from the review as it is now."""
        classes = self._registry.original_spec.classes
        return [
            PlannedClass(
                name=name,
                effect=get_learning_effect(name, classes),
                boxes=len(crops),
                digest=compute_crops_digest(crops),
            )
            for name, crops in self._review.training_crops.items()
        ]

    def start_job(self, max_loss: float | None = None) -> None:
        """Start learning the review, and return once the job has read it.

        Args:
            max_loss: As in `learn`, whose default applies if it is None.

        Raises:
            KindofError: The model cannot learn, or the review has no decision.
            HTTPException: 409, if a job is running.
        """
        assert self._registry.output_directory
        if not self._registry.original_spec.recipe.has_feature_memory:
            raise KindofError("this model has no feature memory; use kindof learn with --replay")
        with self._lock, self._review.lock():
            if self.progress.state == "running":
                raise HTTPException(409, "a training job is already running; wait for it, or stop it")
            request = JobRequest(
                groups_path=self._review.path,
                run_id=self._review.run_id,
                plan=self.build_plan(),
                max_loss=max_loss,
                model_directory=self._registry.original_directory,
                output_directory=self._registry.output_directory,
                options=self._registry.options,
            )
            if not request.plan:
                raise KindofError("the review has no labelled box; name or dismiss a group first")
            process = subprocess.Popen(
                _JOB_COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # only the server receives Ctrl-C
            )
            self.progress = JobProgress(state="running", plan=request.plan)
            self._is_stopped = False
            started = threading.Event()
            monitor = threading.Thread(
                target=self._monitor_job, args=(process, request, started), daemon=True
            )
            self._job = (process, monitor)
            monitor.start()
            started.wait(_START_TIMEOUT_SECONDS)

    def stop_job(self) -> None:
        """Kill the job. If its model is already written, that is served as if the job had finished."""
        with self._lock:
            if self._job:
                process, monitor = self._job
                self._is_stopped = True
                process.kill()
                monitor.join()

    def read_report(self, number: int) -> JobReport | None:
        """Return the report of the job that produced model `number`, if there is one."""
        if number != ORIGINAL_MODEL:
            with suppress(KeyError, OSError, ValueError):
                path = self._registry.list_directories()[number] / REPORT_FILE
                return JobReport.model_validate_json(path.read_bytes())
        return None

    def _monitor_job(
        self, process: subprocess.Popen[bytes], request: JobRequest, started: threading.Event
    ) -> None:
        outcome = JobProgress(
            state="failed", error_message="an internal error occurred; see the server's log"
        )
        try:
            for progress in self._read_progress(process, request):
                started.set()
                if progress.state == "running":
                    self.progress = progress.model_copy(update={"plan": request.plan})
                else:
                    log.warning("The training job failed: %s", progress.error_message)
                    outcome = progress
                    return
            outcome = self._finish_job(process.returncode)
        except KindofError as error:
            log.warning("The training job failed: %s", error)
            outcome = JobProgress(state="failed", error_message=str(error))
        finally:
            self.progress = outcome.model_copy(update={"plan": request.plan, "stopped": self._is_stopped})
            started.set()

    def _read_progress(self, process: subprocess.Popen[bytes], request: JobRequest) -> Iterator[JobProgress]:
        """Yield the job's messages. `process.stdin` stays open, because closing it ends the job."""
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process:
            process.stdin.write(request.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            for line in process.stdout:
                with suppress(ValueError):  # a kill can truncate the last line
                    yield JobProgress.model_validate_json(line)

    def _finish_job(self, exit_code: int) -> JobProgress:
        number = self.progress.lesson
        if number is not None and number in self._registry.list_directories():
            self._registry.switch_model(number)
            log.info("Now serving %s", self._registry.served.detector.model_directory)
            return self.progress.model_copy(update={"state": "done"})
        if self._is_stopped:
            return JobProgress()
        raise KindofError(f"the job exited with code {exit_code}; see the server's log")
