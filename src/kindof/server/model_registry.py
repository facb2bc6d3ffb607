"""The models that can be served: the original one (number 0) and each learned one (`lesson-N`)."""

import re
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from kindof.config.model_spec import SPEC_FILE
from kindof.errors import KindofError
from kindof.inference import Detector
from kindof.system.filesystem import PathLike

ORIGINAL_MODEL = 0


@dataclass(frozen=True)
class DetectorOptions:
    """The keyword arguments of `Detector.load`, serializable for a subprocess."""

    size: int | None = None
    device: str | None = None
    compiled: bool = True
    head: str | None = None
    threads: int | None = None

    def load_detector(self, model: PathLike) -> Detector:
        return Detector.load(model, **vars(self))


@dataclass(frozen=True)
class ServedModel:
    number: int
    detector: Detector
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # unlike a name, unique across servers


def list_lesson_directories(root: Path) -> dict[int, Path]:
    """Return the `lesson-N` directories of `root`, by ascending N."""
    matches = (re.fullmatch(r"lesson-([1-9][0-9]*)", path.name) for path in root.glob("*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))


class ModelRegistry:
    """The available models. `served` is replaced atomically, so a running request keeps its model."""

    def __init__(self, model: PathLike, options: DetectorOptions, output_directory: Path | None) -> None:
        self.options = options
        self.output_directory = output_directory
        self.served = ServedModel(ORIGINAL_MODEL, options.load_detector(model))
        self.original_directory = self.served.detector.model_directory.absolute()
        self.original_spec = self.served.detector.spec
        name = Path(model).name or self.original_directory.name
        # The original can itself be named lesson-N.
        self._original_name = f"{name} (the original)" if re.fullmatch(r"lesson-\d+", name) else name
        self._switch_lock = threading.Lock()

    def list_directories(self) -> dict[int, Path]:
        lessons = list_lesson_directories(self.output_directory) if self.output_directory else {}
        models = {number: path for number, path in lessons.items() if (path / SPEC_FILE).is_file()}
        return {ORIGINAL_MODEL: self.original_directory} | models

    def get_name(self, number: int) -> str:
        return self._original_name if number == ORIGINAL_MODEL else f"lesson-{number}"

    def switch_model(self, number: int) -> None:
        """Serve model `number` once it has loaded. On a KindofError, the served model is unchanged."""
        with self._switch_lock:
            if number != self.served.number:
                directory = self.list_directories().get(number)
                if directory is None:
                    raise KindofError(f"model number {number} does not exist")
                self.served = ServedModel(number, self.options.load_detector(directory))
