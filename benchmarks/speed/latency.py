"""The latency of a warm `predict` and of other detectors, from file to detections, interleaved.

python -m benchmarks.speed.latency IMAGES --work-directory DIR [--peers NAME[:RUNTIME]] [--runtimes R]
    [--model M] [--sizes N] [--aps AP] [--plot FILE] [--device D]
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.peers import PEERS, PUBLISHED_APS, Predictor
from benchmarks.tables import print_header, print_row
from kindof import Detector
from kindof.data import find_images
from kindof.portable.image_io import read_image_size
from kindof.runtime import openvino_cpu

IMAGE_SIZE = (640, 480)  # one size for all images, since a peer is fastest when compiled for a static shape
_LIST_LENGTH = 8
_MARKERS = {"pytorch": "x", "fp32": "s", "bf16": "D", "fp16": "D", "int8": "o"}


class Entry(NamedTuple):
    name: str
    runtime: str


def print_gigaflops(name: str, predictor: Predictor, file: Path) -> None:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # counts attention too
        predictor(file)
    print(f"{name}: {counter.get_total_flops() / 1e9:.0f} GFLOPs\n")


def time_call(predictor: Predictor, argument: object) -> float:
    """Return the milliseconds of one call."""
    time.sleep(0.1)  # the previous predictor's idle threads spin briefly
    start = time.perf_counter()
    predictor(argument)
    return 1000 * (time.perf_counter() - start)


def load_peers(
    names: Sequence[str], runtimes: Sequence[str], example: Path, work_directory: Path, device: str
) -> dict[Entry, Predictor]:
    predictors = {}
    for name, _, only_runtime in (text.partition(":") for text in names):
        peer = PEERS[name]()
        for runtime in [only_runtime] if only_runtime else runtimes:
            if runtime in ("pytorch", "fp16"):
                predictors[Entry(name, runtime)] = peer.build_pytorch_predictor(device, runtime == "fp16")
                continue
            graph_path = work_directory / f"{name}-{'int8' if runtime == 'int8' else 'float'}.xml"
            try:
                predictors[Entry(name, runtime)] = peer.build_openvino_predictor(
                    runtime, [example], graph_path
                )
            except Exception as error:
                print(f"{name} in {runtime} is omitted: {str(error).splitlines()[0]}\n")
    return predictors


def plot_tradeoff(milliseconds: Mapping[Entry, float], aps: Mapping[str, float], path: Path) -> None:
    """Plot the AP of each detector that has one against its time in each runtime."""
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="ms from file to detections", ylabel="AP on COCO val2017")
    points = {entry: value for entry, value in milliseconds.items() if entry.name in aps}
    for name in dict.fromkeys(entry.name for entry in points):
        times = {entry.runtime: value for entry, value in points.items() if entry.name == name}
        color = "tab:red" if name.startswith("kindof") else "tab:blue"
        axes.plot(times.values(), [aps[name]] * len(times), color=color, linewidth=0.5)
        for runtime, value in times.items():
            axes.plot(value, aps[name], _MARKERS[runtime], color=color)
        offset = (0, -13 if name == "rf-detr-n" else 6)  # its AP is that of yolo26s
        axes.annotate(name, (min(times.values()), aps[name]), offset, textcoords="offset points", ha="center")
    for runtime in dict.fromkeys(entry.runtime for entry in points):
        axes.plot([], [], _MARKERS[runtime], color="gray", label=runtime)
    axes.xaxis.set_major_formatter(LogFormatter())
    axes.xaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(3, 0.5)))
    axes.margins(0.12)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(
    images: str,
    *,
    work_directory: Path,
    peers: tuple[str, ...] = tuple(PEERS),
    runtimes: tuple[str, ...] = (),
    model: str = "coco",
    sizes: tuple[int, ...] = (),
    aps: tuple[float, ...] = (),
    plot: Path | None = None,
    count: int = 10,
    flops: bool = False,
    device: str = "cpu",
) -> None:
    """Each round times every detector on one image, and kindof also on a list. The table has the medians.

    Args:
        images: A directory with images of 640 x 480.
        work_directory: A directory that caches the converted peers.
        peers: A peer's name, or NAME:RUNTIME for one runtime. Can be repeated, as can the other lists.
        runtimes: pytorch, which is fp32, or OpenVINO in fp32, bf16 or int8. On a GPU, pytorch or fp16.
        model: The kindof model.
        sizes: kindof's input size; by default, the model's. The first is compared with the peers.
        aps: kindof's AP at each of `sizes`, from `kindof eval`.
        plot: An image file for the plot of AP against time.
        count: The number of rounds.
        flops: Also count the floating-point operations of kindof, and of each peer that runs in PyTorch.
        device: cpu or cuda.
    """
    torch.manual_seed(0)
    cpu_runtimes = ("pytorch", "bf16" if openvino_cpu.has_bf16() else "fp32", "int8")
    runtimes = runtimes or (cpu_runtimes if device == "cpu" else ("pytorch", "fp16"))
    example, *files = [file for file in find_images(images) if read_image_size(file) == IMAGE_SIZE]
    work_directory.mkdir(parents=True, exist_ok=True)
    if device == "cpu":
        processor = openvino_cpu.get_core().get_property("CPU", "FULL_DEVICE_NAME").strip()
        print(f"{processor}, {openvino_cpu.get_core_count(None)} cores, bf16: {openvino_cpu.has_bf16()}\n")
    else:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")

    predictors: dict[Entry, Predictor] = {}
    for size in sizes or [None]:
        for runtime in (runtime for runtime in runtimes if runtime != "pytorch"):
            precision = "bf16" if runtime == "fp16" else runtime  # with CUDA, it means fp16
            detector = Detector.load(model, device=device, size=size, precision=precision)
            predictors[Entry(f"kindof {detector.size}", runtime)] = detector.predict
    names = list(dict.fromkeys(entry.name for entry in predictors))
    default = Detector.load(model, device=device, size=sizes[0] if sizes else None)
    predictors |= load_peers(peers, runtimes, example, work_directory, device)
    if flops:
        for size in sizes or [None]:
            detector = Detector.load(model, device=device, size=size, compiled=False)
            print_gigaflops(f"kindof {detector.size}", detector.predict, example)
        for entry in (entry for entry in predictors if entry.runtime == "pytorch"):
            print_gigaflops(entry.name, predictors[entry], example)
    # Another detector, since single images are slower for a while after a list.
    predictors[Entry(names[0], "default")] = Detector.load(model, device=device, size=default.size).predict

    rounds = []
    for file in [example, *files[:count]]:
        times = [time_call(predictor, file) for predictor in predictors.values()]
        rounds.append([*times, time_call(default.predict, files[:_LIST_LENGTH]) / _LIST_LENGTH])
    entries = [*predictors, Entry(names[0], "default, in a list")]
    milliseconds = dict(zip(entries, np.median(rounds[1:], axis=0), strict=True))

    all_aps = PUBLISHED_APS | dict(zip(names, aps, strict=False))
    print_header("", "runtime", "AP", "ms", "times kindof's default", "times kindof's in this runtime")
    for entry, value in milliseconds.items():
        baselines = (milliseconds.get(Entry(names[0], runtime)) for runtime in ("default", entry.runtime))
        ratios = (f"{value / baseline:.2f}" if baseline else "" for baseline in baselines)
        print_row(*entry, all_aps.get(entry.name, ""), f"{value:.0f}", *ratios)
    if plot:
        plot_tradeoff(
            {key: value for key, value in milliseconds.items() if key.runtime in _MARKERS}, all_aps, plot
        )


if __name__ == "__main__":
    cyclopts.run(main)
