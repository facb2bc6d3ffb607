"""Small synthetic images, data sets and samples."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kindof.data import Sample
from kindof.portable.box_ops import box_area

CLASS_COLORS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def make_shape_images(count, seed, colors=CLASS_COLORS):
    """Return `count` pairs of an image of two rectangles on gray noise, and its [(class, box)]."""
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(count):
        noise = Image.fromarray(rng.integers(100, 160, (6, 8), dtype=np.uint8))
        image = noise.resize((160, 120)).convert("RGB")
        objects = []
        for offset in (0, 80):
            name = str(rng.choice(list(colors)))
            width, height = rng.integers(35, 70, 2).tolist()
            x = offset + int(rng.integers(80 - width))
            y = int(rng.integers(120 - height))
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), colors[name])
            objects.append((name, (x, y, x + width, y + height)))
        images.append((image, objects))
    return images


def write_coco(directory, images, labelled_classes=CLASS_COLORS):
    """Write `images` as a COCO split, annotating only `labelled_classes`."""
    directory.mkdir(parents=True)
    ids = {name: 7 * (index + 1) for index, name in enumerate(labelled_classes)}
    records = []
    annotations = []
    for index, (image, objects) in enumerate(images):
        image.save(directory / f"{index}.png")
        records.append(
            {"id": index, "file_name": f"{index}.png", "width": image.width, "height": image.height}
        )
        annotations += [
            {"image_id": index, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for name, (x1, y1, x2, y2) in objects
            if name in ids
        ]
    categories = [{"id": id_, "name": name} for name, id_ in ids.items()]
    content = {"images": records, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(content))
    return directory


def write_files(root, files):
    """Write `files`, which maps each path under `root` to its text, bytes, JSON or image (width, height)."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", content, "grey").save(path)
        elif isinstance(content, dict):
            path.write_text(json.dumps(content))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_sample(*objects, crowd=(), difficult=(), listed=1):
    """Return a 100 x 100 sample of (class, box) pairs."""
    boxes = np.array([box for _, box in objects], dtype=float).reshape(-1, 4)
    flags = (np.isin(np.arange(len(objects)), indices) for indices in (crowd, difficult))
    return Sample(Path("a.jpg"), 100, 100, boxes, tuple(name for name, _ in objects), *flags, listed)


def find_single_object_images(samples, class_name):
    """Map the path of each sample with exactly one large `class_name` object to its box [1, 4]."""
    boxes = {}
    for sample in samples:
        if sample.labels.count(class_name) == 1:
            box = sample.boxes[np.equal(sample.labels, class_name)]
            if 0.05 < box_area(box)[0] / (sample.width * sample.height) < 0.6:
                boxes[sample.path] = box
    return boxes
