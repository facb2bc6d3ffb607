"""The output directory of a training run: its lock, its run key and the result."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kindof.config.model_spec import CHECKPOINT_FILE, SPEC_FILE, ModelSpec
from kindof.errors import KindofError
from kindof.evaluation.retention import ModelCheck
from kindof.mining import get_source_identity
from kindof.system import distributed
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import list_files, lock_output_directory
from kindof.system.progress import log
from kindof.training.inputs import TrainingData


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train` or `learn`. It is path-like, so it is accepted wherever a model path is."""

    folder: Path
    spec: ModelSpec
    problems: list[str]  # one error message per skipped image
    checks: list[ModelCheck] = field(default_factory=list)  # of `learn`, against the previous model

    def __fspath__(self) -> str:
        return os.fspath(self.folder)


def check_distinct_directories(model_directory: Path, output_directory: Path, verb: str) -> None:
    """Raise KindofError if the run would replace its input model, since it could then not be resumed."""
    if output_directory.resolve() == model_directory.resolve():
        raise KindofError(f"{output_directory} is the model to {verb} from; choose another --out")


@contextmanager
def lock_run_directory(directory: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Lock `directory` on the main process.

    Raises:
        KindofError: If it is locked, or contains files that neither `resume` nor `overwrite` allows.
    """

    def acquire_lock() -> None:
        stack.enter_context(lock_output_directory(directory))
        has_checkpoint = (directory / CHECKPOINT_FILE).exists()
        if not (overwrite or (resume and has_checkpoint)) and list_files(directory):
            content = "a model; " if (directory / SPEC_FILE).exists() else "files; "
            if has_checkpoint:
                content = "an unfinished run; continue it with --resume, "
            raise KindofError(f"{directory} already holds {content}choose another --out, or add --overwrite")
        if resume and not has_checkpoint:
            log.info("There is no run to resume in %s, so this one starts from the beginning.", directory)

    with ExitStack() as stack:
        distributed.run_on_main_process(acquire_lock)
        yield


def compute_run_key(spec: ModelSpec, data: TrainingData) -> str:
    """Return a digest of `spec` and `data`. A checkpoint is resumed only if its key is equal."""
    examples = data.all_examples
    labels = [
        (e.digest, e.sample.labels, e.sample.boxes.tobytes(), e.sample.crowd.tobytes()) for e in examples
    ]
    exhaustive_classes = [sorted(example.sample.exhaustive_classes or ()) for example in examples]
    proposal_source = get_source_identity(spec.recipe.mining.proposals)
    return compute_cache_key(spec.model_dump_json(), labels, exhaustive_classes, proposal_source)
