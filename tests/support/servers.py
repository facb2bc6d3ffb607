"""A real server in a thread, and a discovery directory for it to review."""

import io
import threading
from contextlib import contextmanager

import httpx

from kindof import Detection
from kindof.discovery import DetectedInstance, Discovery, Group, ImageInfo
from kindof.discovery.outputs import PASSES_DIRECTORY, write_outputs
from kindof.server.access import AccessPolicy
from kindof.server.application import create_app
from kindof.server.model_registry import DetectorOptions, ModelRegistry
from kindof.server.startup import create_listener, create_server, get_url, open_review
from kindof.server.uploads import UploadLimits
from support.samples import CLASS_COLORS, make_shape_images

UNKNOWN_CLASS_COLORS = {"green": (30, 200, 30), "yellow": (240, 240, 30)}
TIMEOUT_SECONDS = 600  # only a hang takes this long


def write_discovery_directory(root):
    """Write `root/images` and `root/discovery`, with green in groups 1 and 2 and yellow in group 3."""
    directory = root / "discovery"
    (root / "images").mkdir()
    (directory / PASSES_DIRECTORY).mkdir(parents=True)
    instances = {name: [] for name in UNKNOWN_CLASS_COLORS}
    images = make_shape_images(18, 8, UNKNOWN_CLASS_COLORS | {"red": CLASS_COLORS["red"]})
    for index, (image, objects) in enumerate(images):
        path = root / "images" / f"{index}.png"
        image.save(path)
        for name, box in objects:
            if name in instances:
                detection = Detection(box, 0.5, "object", False)
                instances[name].append(DetectedInstance(ImageInfo(path, "", *image.size), 0, detection))
    member_lists = instances["green"][:-3], instances["green"][-3:], instances["yellow"]
    groups = [Group(f"group {rank}", ("object",), members) for rank, members in enumerate(member_lists, 1)]
    write_outputs(directory, Discovery(len(images), groups, [], [], []), [])
    return directory


@contextmanager
def run_server(model, review_directory=None, access_policy=None, port=0, **limits):
    """Yield a client of a server on loopback. Models run in PyTorch, which loads faster than compiling."""
    options = DetectorOptions(device="cpu", compiled=False)
    registry = ModelRegistry(model, options, review_directory and review_directory / "models")
    review = review_directory and open_review(review_directory)
    server = create_server(
        create_app(registry, review, access_policy or AccessPolicy(), UploadLimits(**limits))
    )
    with create_listener("127.0.0.1", port) as listener, create_client(get_url(listener)) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


def create_client(url):
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False)


def encode_image(image, image_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()
