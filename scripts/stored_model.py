"""Create the test model of the current format. Run it once for each new format.

PYTHONPATH=tests python scripts/stored_model.py

The archive contains `model/`, its tiny backbone as a Hugging Face cache, an image and its detections.
"""

import json
import tempfile
from pathlib import Path
from zipfile import ZIP_LZMA, ZipFile

import numpy as np
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from support.samples import make_shape_images, write_coco
from transformers import Dinov2Config, Dinov2Model

import kindof
from kindof.config.model_spec import FORMAT_VERSION, MODEL_FILES, WEIGHTS_FILE, ModelSpec
from kindof.model.feature_memory import FeatureMemory

ARCHIVE_PATH = Path(__file__).parents[1] / "tests" / "stored" / f"format-{FORMAT_VERSION}.zip"
BACKBONE = "example/tiny-dinov2"
SIZE = 84
SNAPSHOT = Path("hub", f"models--{BACKBONE.replace('/', '--')}", "snapshots", "1" * 40)


def shrink_model(model_directory: Path) -> None:
    """Quantize the large weights so that they compress well, and subsample the memory's unlabelled rows."""
    weights = load_file(model_directory / WEIGHTS_FILE)
    for name, tensor in weights.items():
        if tensor.dtype == torch.float16:
            step = 2 ** tensor.float().std().log2().round()
            weights[name] = ((tensor / step).round() * step + 0).half()  # adding 0 removes negative zeros
    save_file(weights, model_directory / WEIGHTS_FILE)
    memory = FeatureMemory.load(model_directory)
    keep_mask = (memory.classes >= 0) | (np.arange(len(memory.classes)) % 20 == 0)
    memory.select_rows(keep_mask).save(model_directory)


def write_archive(root: Path) -> None:
    """Train the model in the temporary directory `root`, and write `ARCHIVE_PATH`, which must not exist."""
    constants.HF_HUB_CACHE = str(root / "hub")
    constants.HF_HUB_OFFLINE = True
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=SIZE)
    Dinov2Model(config).half().save_pretrained(root / SNAPSHOT)

    recipe = kindof.Recipe().changed(queries=64, hidden=32, head_learning_rate=0.005, mosaics={2: 1})
    data = write_coco(root / "shapes", make_shape_images(60, seed=0))
    model_directory = root / "model"
    kindof.train(data, model_directory, recipe=recipe, backbone=BACKBONE, size=SIZE, device="cpu")
    shrink_model(model_directory)
    taxonomy = {"groups": {"warm": ["red"], "cold": ["blue"]}, "senses": {}}  # independent of WordNet
    ModelSpec.load(model_directory).model_copy(update=taxonomy).save(model_directory)

    ((image, _),) = make_shape_images(1, seed=99)
    image.save(root / "image.png")
    detector = kindof.Detector.load(model_directory, device="cpu", compiled=False)
    detections = detector.predict(image, threshold=0).to_dict()["detections"]
    (root / "expected.json").write_text(json.dumps(detections[:5], indent=1))

    paths = [*(model_directory / name for name in MODEL_FILES), *(root / SNAPSHOT).iterdir()]
    with ZipFile(ARCHIVE_PATH, "x", ZIP_LZMA) as archive:
        for path in filter(Path.exists, [*paths, root / "image.png", root / "expected.json"]):
            archive.write(path, path.relative_to(root))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_archive(Path(directory))
