"""The number of matched unknown detections that are assigned a group, with and without the namer.

python -m benchmarks.accuracy.naming DATA [--model M]
"""

from itertools import compress
from pathlib import Path

import cyclopts

from kindof import Detector
from kindof.data import DataSource
from kindof.evaluation import match_detections
from kindof.portable.labelling import GENERIC_LABEL


def main(data: Path, *, model: str = "voc") -> None:
    source = DataSource(data)
    samples = source.read_split(source.get_test_split()).samples
    for use_namer in (True, False):
        detector = Detector.load(model, namer=use_namer)
        detections = [detector.predict(sample.path).detections for sample in samples]
        matches = match_detections(samples, detections, detector.classes)
        is_matched_unknown = (matches.class_indices == matches.unknown_index) & (matches.matched_objects >= 0)
        labels = list(compress(matches.labels, is_matched_unknown))
        grouped_count = sum(label != GENERIC_LABEL for label in labels)
        print(f"namer={use_namer}: {grouped_count} of {len(labels)} matched unknown detections have a group")


if __name__ == "__main__":
    cyclopts.run(main)
