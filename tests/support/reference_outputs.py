"""The runs whose outputs are stored in `tests/stored/reference-*.json`.

They use public names only and share no code with the other tests, so that any version of kindof can run them.
`python -m support.reference_outputs`, in `tests`, overwrites the files after an intended change of results.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageDraw
from transformers import Dinov2Config, Dinov2Model

import kindof

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
IMAGE_NAMES = ("astronaut.png", "coffee.png", "motorcycle_left.png")
OLD_COLORS = {"red": (220, 30, 30), "blue": (30, 30, 220)}
ALL_COLORS = OLD_COLORS | {"green": (30, 200, 30)}
STORED_DETECTION_COUNT = 20


def make_images(image_count, seed, colors):
    """Return (image, [(class_name, xywh)]) pairs, each of two rectangles on a noisy gray background."""
    generator = np.random.default_rng(seed)
    images = []
    for _ in range(image_count):
        noise = Image.fromarray(generator.integers(100, 160, (6, 8), dtype=np.uint8))
        image = noise.resize((160, 120)).convert("RGB")
        objects = []
        for offset in (0, 80):
            class_name = str(generator.choice(list(colors)))
            width, height = generator.integers(35, 70, 2).tolist()
            x = offset + int(generator.integers(80 - width))
            y = int(generator.integers(120 - height))
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), colors[class_name])
            objects.append((class_name, [x, y, width, height]))
        images.append((image, objects))
    return images


def write_dataset(directory, images, class_names):
    """Write `images` as a COCO split in which only `class_names` are labelled."""
    directory.mkdir(parents=True)
    class_ids = {name: index + 1 for index, name in enumerate(class_names)}
    categories = [{"id": class_id, "name": name} for name, class_id in class_ids.items()]
    content = {"images": [], "annotations": [], "categories": categories}
    for index, (image, objects) in enumerate(images):
        image.save(directory / f"{index}.png")
        content["images"].append({"id": index, "file_name": f"{index}.png", "width": 160, "height": 120})
        for name, box in objects:
            if name in class_ids:
                annotation = {"image_id": index, "category_id": class_ids[name], "bbox": box}
                content["annotations"].append(annotation)
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


def write_inputs(directory):
    """Write a random DINOv2 (`backbone`), a two-class dataset (`old`) and one of a third class (`new`)."""
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=112)
    Dinov2Model(config).save_pretrained(directory / "backbone")
    write_dataset(directory / "old/train", make_images(24, 0, OLD_COLORS), OLD_COLORS)
    write_dataset(directory / "old/valid", make_images(26, 1, OLD_COLORS), OLD_COLORS)
    write_dataset(directory / "new", make_images(12, 2, ALL_COLORS), ["green"])


def serialize_detections(detections):
    """Return one [label, known, path, score, box] row for each detection."""
    return [
        [item.label, item.known, list(item.path), round(item.score, 5), [round(x, 2) for x in item.box]]
        for item in detections
    ]


def run_stored_model():
    """Return the fp32 detections of 0.1.0's `voc` at its default threshold, and at threshold 0."""
    detector = kindof.Detector.load(
        STORED_DIRECTORY / "format-1-voc", device="cpu", compiled=False, precision="fp32"
    )
    outputs = {}
    for name in IMAGE_NAMES:
        path = Path(skimage.data.data_dir) / name
        outputs[f"{name}, default threshold"] = serialize_detections(detector.predict(path))
        outputs[f"{name}, threshold 0"] = serialize_detections(detector.predict(path, threshold=0))
    return outputs


def summarize_model(model_directory):
    """Return the classes, thresholds and known detections of a model trained on `write_inputs`."""
    spec = json.loads((model_directory / "model.json").read_text())
    detector = kindof.Detector.load(model_directory, device="cpu", compiled=False)
    detections = [detector.predict(image, threshold=0) for image, _ in make_images(3, 3, ALL_COLORS)]
    return {
        **{key: spec[key] for key in ("classes", "class_ids", "groups", "lessons", "calibrated")},
        "thresholds": spec["thresholds"],
        "detections": [serialize_detections(item)[:5] for item in detections],
    }


def run_training(directory):
    """Run a tiny `train` and `learn` under `directory`, and return a summary of each model."""
    write_inputs(directory)
    recipe = kindof.Recipe.load("default").changed(
        precision="fp32", epochs=4, head_epochs=8, head_learning_rate=0.01, mosaics={2: 1}, queries=64
    )
    trained = directory / "trained"
    learned = directory / "learned"
    backbone = directory / "backbone"
    kindof.train(directory / "old", trained, recipe=recipe, backbone=backbone, size=112, device="cpu")
    kindof.learn(directory / "new", learned, model=trained, device="cpu")
    return {"train": summarize_model(trained), "learn": summarize_model(learned)}


def load_reference(name):
    return json.loads((STORED_DIRECTORY / f"reference-{name}.json").read_text())


def save_reference(name, outputs):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items()]
    (STORED_DIRECTORY / f"reference-{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    save_reference("voc", {key: rows[:STORED_DETECTION_COUNT] for key, rows in run_stored_model().items()})
    with tempfile.TemporaryDirectory() as temporary_directory:
        save_reference("training", run_training(Path(temporary_directory)))
