"""Trace a transformer model's graphs again, after a change to its code or its weights.

python scripts/runtime_files.py MODEL_DIRECTORY [--data DATA]
"""

import logging
from pathlib import Path

import cyclopts

from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.model.files import find_namer
from kindof.runtime.graph_archive import write_graphs
from kindof.training.runtime_files import write_runtime_files


def main(directory: Path, *, data: Path | None = None) -> None:
    """Rewrite the model's graph archive.

    Args:
        directory: The model.
        data: Also measure the int8 ranges on this data set's `train` split, and select the default precision
            on its `valid` split. The model's `recipe.calibration` has the numbers of images.
    """
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if data is None:
        spec = ModelSpec.load(directory)
        write_graphs(directory, spec, find_namer(directory, spec), source=None)
    else:
        training, validation = (DataSource(data).read_split(name).samples for name in ("train", "valid"))
        write_runtime_files(directory, training, validation, origin=None)


if __name__ == "__main__":
    cyclopts.run(main)
