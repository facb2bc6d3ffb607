"""Synthetic videos, and a stub detector for them."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from kindof import Detection, Detections, Detector
from kindof.config import ModelSpec
from kindof.inference.detector import ImageOutputs
from kindof.model.files import find_model
from kindof.portable.image_io import read_image

RED = (200, 30, 30)
GRAY = (40, 40, 40)


class RedBoxDetector(Detector):
    """Reports the red pixels' bounding box as an unknown animal. `on_call(index)` runs before each image."""

    model_directory = find_model("coco")
    spec = ModelSpec.load(model_directory)
    taxonomy = spec.taxonomy
    size = 448
    namer_path = None
    threads = 1
    tiles = 1
    lanes = 1
    precision = "int8"

    def __init__(self, on_call=lambda index: None):
        self.on_call = on_call
        self.call_count = 0

    def run_model(self, source):
        self.on_call(self.call_count)
        self.call_count += 1
        image = read_image(source)
        return ImageOutputs(source, *image.size, find_red_boxes(image))

    def postprocess(self, image_outputs, threshold=None):
        source, width, height, boxes, _ = image_outputs
        detections = tuple(Detection(box, 0.8, "animal", False, ("animal",)) for box in boxes)
        return Detections(
            str(source) if isinstance(source, Path) else None, width, height, detections, source
        )


def find_red_boxes(image):
    pixels = np.array(image, int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 2] > 85)
    return [tuple(map(float, (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)))] if len(xs) else []


def make_frame_image(left=8, size=(96, 64)):
    """Return a gray image with a 24 x 16 red rectangle at x = `left`, or with none if `left` is None."""
    image = Image.new("RGB", size, GRAY)
    if left is not None:
        image.paste(RED, (left, 8, left + 24, 24))
    return image


def write_video(
    path, images, times_ms=None, codec="libx264", pixel_format="yuv420p", setup=None, options=None, **colors
):
    """Encode `images` at 10 frames per second, or at `times_ms`. `setup(stream)` runs before encoding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, options={"qp": "4"} if codec == "libx264" else {})
        context = stream.codec_context
        context.width, context.height = images[0].size
        context.pix_fmt = pixel_format
        context.thread_count = 1
        if times_ms:
            context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image).reformat(format=pixel_format, **colors)
            if colors:
                context.color_range = frame.color_range
                context.colorspace = frame.colorspace
            frame.pts = times_ms[index] if times_ms else 100 * index
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_walk_video(path):
    """Write 2 s in which an object crosses the frame from 0.3 s to 1.2 s, and is absent at 0.8 s."""
    return write_video(
        path, [make_frame_image(4 * n if 3 <= n <= 12 and n != 8 else None) for n in range(20)]
    )


def decode_video(path):
    """Return the time and the image of each frame."""
    with av.open(path) as container:
        return [(round(frame.time, 3), frame.to_image()) for frame in container.decode(video=0)]


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def list_events(lines):
    return [(line["frame"], e["event"], e["track"], e["time"]) for line in lines for e in line["events"]]
