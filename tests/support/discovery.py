"""Images of flat rectangles, and a stub detector whose embeddings follow from their colors.

A rectangle's red channel is its category, and its green channel its identity. Two identities of one
category have a cosine similarity of 0.7.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kindof import Detection, Detector
from kindof.config import BackboneSpec, ModelSpec, Preprocessing
from kindof.inference.detector import ImageOutputs
from kindof.portable.detection import Level
from kindof.portable.image_io import read_image

EMBEDDING_WIDTH = 300
FOX, PIZZA, ROCK, OUTLIER, DOG, WOLF = range(10, 70, 10)
TAXONOMY_PATHS = {FOX: ("animal",), PIZZA: ("=food",), DOG: ("animal", "dog"), WOLF: ("animal", "dog")}


def make_embedding(category, identity):
    embedding = np.zeros(EMBEDDING_WIDTH, np.float32)
    embedding[[category // 10, 10 + identity]] = np.sqrt([0.7, 0.3])
    return embedding


class FlatColorDetector(Detector):
    """Detects each flat color on white. `on_call(index)` runs before each image."""

    size = 112
    namer_path = None
    tiles = 1
    lanes = 1
    precision = "int8"
    spec = ModelSpec(
        classes=["dog"],
        class_ids={"dog": 1},
        groups={"animal": ["dog"], "=food": []},
        backbone=BackboneSpec(id="none", revision="none", width=EMBEDDING_WIDTH, patch=14),
        preprocessing=Preprocessing(size=size),
    )
    taxonomy = spec.taxonomy

    def __init__(self, model_directory, on_call=lambda index: None):
        self.model_directory = Path(model_directory)
        self.on_call = on_call
        self.call_count = 0
        self.semantics = {}  # an embedding by category

    def run_model(self, source):
        image = read_image(source)
        self.on_call(self.call_count)
        self.call_count += 1
        return ImageOutputs(image, *image.size, None)

    def postprocess_with_features(self, image_outputs, threshold=None):
        image = image_outputs.source
        detections = []
        embeddings = []
        semantics = []
        for color in sorted(color for _, color in image.getcolors()):
            category, identity, blue = color
            if blue == 0:
                ys, xs = np.nonzero((np.array(image) == color).all(axis=2))
                box = tuple(map(float, (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)))
                profile = tuple(Level(name, 0.8) for name in TAXONOMY_PATHS.get(category, ()))
                path = TAXONOMY_PATHS.get(category, ("object",))
                detections.append(Detection(box, 0.5, path[-1], category in (DOG, WOLF), path, profile))
                embeddings.append(np.tile(make_embedding(category, identity), 4))
                semantics.append(self.semantics.get(category, np.zeros(0)))
        embeddings = np.array(embeddings, np.float32).reshape(-1, 4 * EMBEDDING_WIDTH)
        return tuple(detections), embeddings, semantics


def create_detector(model_directory):
    """Return a `FlatColorDetector` with a placeholder weights file in `model_directory`."""
    model_directory.mkdir()
    (model_directory / "model.safetensors").write_bytes(b"first")
    return FlatColorDetector(model_directory)


def write_image(path, *objects, **save_options):
    """Write a 120 x 80 image. Each of `objects` is (category, identity, left edge)."""
    image = Image.new("RGB", (120, 80), "white")
    for category, identity, left in objects:
        ImageDraw.Draw(image).rectangle((left, 10, left + 19, 39), (category, identity, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **save_options)


def write_collection(root):
    """Write ten images, with repeated file names: 5 foxes, 3 pizzas, an outlier, a dog and a wolf."""
    for index in range(5):
        write_image(root / "north [1]" / f"{index}.png", (FOX, index, 10))
    for index in range(3):
        write_image(root / "süd" / f"{index}.png", (PIZZA, 10 + index, 50))
    write_image(root / "rare.png", (OUTLIER, 20, 10), (DOG, 21, 40), (WOLF, 22, 70))
    write_image(root / "empty.png")
    return root


def list_group_sizes(discovery):
    return [(group.kind, len(group.members)) for group in discovery.groups]
