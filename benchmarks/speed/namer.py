"""The time that the namer adds to a warm `predict`.

python -m benchmarks.speed.namer DATA [--model M] [--images N]
"""

import time
from pathlib import Path
from statistics import median

import cyclopts

from kindof import Detector
from kindof.data import DataSource


def main(data: Path, *, model: str = "voc", images: int = 60) -> None:
    source = DataSource(data)
    samples = source.read_split(source.get_test_split()).samples[:images]
    detectors = {use_namer: Detector.load(model, namer=use_namer) for use_namer in (True, False)}
    ratios = []
    for index, sample in enumerate(samples):
        seconds = {}
        for use_namer in (False, True) if index % 2 else (True, False):  # alternate which runs first
            start = time.perf_counter()
            detectors[use_namer].predict(sample.path)
            seconds[use_namer] = time.perf_counter() - start
        ratios.append(seconds[True] / seconds[False])
    print(f"median ratio of the time with the namer to the time without: {median(ratios):.3f}")


if __name__ == "__main__":
    cyclopts.run(main)
