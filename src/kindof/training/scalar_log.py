"""A synchronous TensorBoard writer. `SummaryWriter` uses a thread, which crashes when the disk is full."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

LOG_INTERVAL_STEPS = 10


class ScalarLog:
    """An event file in `output_directory`/logs."""

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / "logs"
        self.directory.mkdir(exist_ok=True)
        self._path = self.directory / f"events.out.tfevents.{time.time():.6f}"
        self._write_event(file_version="brain.Event:2")

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Append `value` to the series `tag`."""
        self._write_event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]})

    def _write_event(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
