"""Time and peak memory of each command, including start-up, relative to a warm `Detector`. Linux only.

python -m benchmarks.speed.commands COCO_DATA [--counts N] [--only TEXT] [--model M]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import av
import cyclopts
from PIL import Image

from benchmarks.tables import print_header, print_row
from kindof import Detector
from kindof.data import DataSource, Sample
from kindof.portable.image_io import read_image

Command = Sequence[object]
KINDOF = (sys.executable, "-m", "kindof")
NEW_CLASS = "pizza"
# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
MEASURE_PROGRAM = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


def measure_command(command: Command) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak memory in MB of `command`."""
    process = subprocess.run(
        [sys.executable, "-c", MEASURE_PROGRAM, *map(str, command)], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stderr)
    seconds, megabytes = map(float, process.stdout.split())
    return seconds, megabytes


def write_dataset(directory: Path, samples: Sequence[Sample], only_class: str | None = None) -> Path:
    """Write `samples` as a COCO split of symbolic links, with the boxes of `only_class` or of all classes."""
    directory.mkdir(parents=True)
    names = [only_class] if only_class else sorted({name for sample in samples for name in sample.labels})
    images = []
    boxes = []
    for index, sample in enumerate(samples):
        (directory / sample.path.name).symlink_to(sample.path.resolve())
        images.append({"id": index, "file_name": sample.path.name})
        boxes += [
            {"image_id": index, "category_id": names.index(name), "bbox": [x, y, right - x, bottom - y]}
            for name, (x, y, right, bottom) in zip(sample.labels, sample.boxes.tolist(), strict=True)
            if name in names
        ]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    content = {"images": images, "annotations": boxes, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(content))
    return directory


def write_video(path: Path, samples: Sequence[Sample], frame_count: int) -> Path:
    """Write a 1080p video that pans across a new image every second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", rate=25, width=1920, height=1080, options={"preset": "veryfast"}
        )
        for index in range(frame_count):
            second, step = divmod(index, 25)
            if not step:
                background = read_image(samples[second].path).resize((2020, 1080))
            image = background.crop((4 * step, 0, 4 * step + 1920, 1080))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def write_large_images(directory: Path, samples: Sequence[Sample]) -> Path:
    """Write 24-megapixel JPEGs, with noise so that their file size is that of a camera's."""
    directory.mkdir()
    noise = Image.merge("RGB", [Image.effect_noise((6000, 4000), 64)] * 3)
    for sample in samples:
        image = Image.blend(read_image(sample.path).resize((6000, 4000)), noise, 0.08)
        image.save(directory / sample.path.name, quality=92)
    return directory


def iterate_commands(
    work_directory: Path, samples: Sequence[Sample], counts: Sequence[int], model: str
) -> Iterator[tuple[str, int, Command]]:
    """Yield each row's name, image count and command."""

    def build_command(name: str, *arguments: object) -> Command:
        return *KINDOF, name, *arguments, "--model", model

    image_path = samples[0].path
    yield "start: import torch", 0, (sys.executable, "-c", "import torch")
    yield "start: import torch, torchvision", 0, (sys.executable, "-c", "import torch, torchvision")
    yield "start: --help", 0, (*KINDOF, "--help")
    yield "start: predict one.jpg", 0, build_command("predict", image_path)
    program = f"from kindof import Detector; Detector.load({model!r}).predict({str(image_path)!r})"
    yield "start: Detector.load, predict", 0, (sys.executable, "-c", program)
    for count in counts:
        output_directory = work_directory / str(count)
        directory = write_dataset(output_directory / "test", samples[:count])
        yield "predict", count, build_command("predict", directory)
        yield (
            "predict, 1080p video",
            count,
            build_command("predict", write_video(output_directory / "video.mp4", samples, count)),
        )
        yield "discover", count, build_command("discover", directory, "--out", output_directory / "groups")
        yield "audit", count, build_command("audit", directory, "--out", output_directory / "audit")
        if count == min(counts):
            yield (
                "predict --out",
                count,
                build_command("predict", directory, "--out", output_directory / "drawn"),
            )
            yield "predict --tiles 2", count, build_command("predict", directory, "--tiles", 2)
            if Detector.load(model, device="cpu").supports_prompts:
                yield "predict --text", count, build_command("predict", directory, "--text", "helmet,penguin")
            yield "eval", count, build_command("eval", directory / "_annotations.coco.json")
    large_images = write_large_images(work_directory / "large", samples[:30])
    yield "predict, 24 megapixels", 30, build_command("predict", large_images)
    yield (
        "predict --out, 24 megapixels",
        30,
        build_command("predict", large_images, "--out", work_directory / "drawn"),
    )
    few_shot_samples = [sample for sample in samples if sample.labels.count(NEW_CLASS) == 1][:10]
    few_shot_data = write_dataset(work_directory / "few-shot/train", few_shot_samples, NEW_CLASS)
    yield (
        "learn from 10 boxes",
        10,
        build_command("learn", few_shot_data.parent, "--out", work_directory / "learned"),
    )
    yield "predict, 150 files", 150, build_command("predict", *(sample.path for sample in samples[:150]))
    yield "export", 2, build_command("export", "--out", work_directory / "exported")


def main(data: Path, *, counts: tuple[int, ...] = (100, 1000), only: str = "", model: str = "voc") -> None:
    """Time each command after compiling the model. A start-up row is the median of five runs.

    Args:
        data: A dataset with COCO's classes, whose training images are used.
        counts: An image count. Can be repeated.
        only: Run the rows whose names contain this text.
        model: A model without the class pizza.
    """
    samples = DataSource(data).read_split("train").samples
    detector = Detector.load(model, device="cpu")
    files = [sample.path for sample in samples[:40]]
    detector.predict(files[:4])

    def measure_warm_rate() -> float:
        start = time.perf_counter()
        detector.predict(files)
        return len(files) / (time.perf_counter() - start)

    print_header("", "images", "seconds", "MB", "images per second", "of the warm rate")
    rate_after = 0.0
    with tempfile.TemporaryDirectory() as work_directory:
        for name, count, command in iterate_commands(Path(work_directory), samples, counts, model):
            if only not in name:
                continue
            if not count:
                seconds, megabytes = map(
                    median, zip(*(measure_command(command) for _ in range(5)), strict=True)
                )
                print_row(name, "", f"{seconds:.2f}", f"{megabytes:.0f}", "", "")
                continue
            rate_before = rate_after or measure_warm_rate()
            seconds, megabytes = measure_command(command)
            rate_after = measure_warm_rate()
            rate = count / seconds
            relative_rate = 2 * rate / (rate_before + rate_after)
            print_row(
                name, count, f"{seconds:.1f}", f"{megabytes:.0f}", f"{rate:.1f}", f"{relative_rate:.0%}"
            )


if __name__ == "__main__":
    cyclopts.run(main)
