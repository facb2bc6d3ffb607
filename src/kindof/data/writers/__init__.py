"""Writers of data sets, in the layouts that labelling tools import."""

from kindof.data.writers import coco, label_studio, voc, yolo
from kindof.data.writers.base import DatasetWriter

WRITER_BUILDERS = {
    "coco": coco.build_writer,
    "yolo": yolo.build_writer,
    "voc": voc.build_writer,
    "label-studio": label_studio.build_writer,
}
"""Each format's function from a split name to a writer."""
WRITERS = {name: build_writer("train") for name, build_writer in WRITER_BUILDERS.items()}

__all__ = ["WRITERS", "WRITER_BUILDERS", "DatasetWriter"]
