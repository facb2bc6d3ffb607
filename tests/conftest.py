import gc
import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from support.paths import REPOSITORY_ROOT
from support.samples import make_shape_images, write_coco

import kindof

gc.set_threshold(50_000)  # with PyTorch imported, each full collection takes about a second

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory, worker_id):
    """The temporary directory that all pytest-xdist workers share."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


@pytest.fixture(scope="session", autouse=True)
def cache_directory(session_directory):
    """One cache for all workers, so that each graph is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINDOF_CACHE", str(session_directory / "cache"))
        yield Path(os.environ["KINDOF_CACHE"])


@pytest.fixture(scope="session")
def real_data_directory():
    directory = Path(os.environ.get("KINDOF_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the real data in KINDOF_TEST_DATA, by default ../shared/data")
    return directory


@pytest.fixture(scope="session")
def sample_image_directory():
    import skimage.data

    return Path(skimage.data.data_dir)


@pytest.fixture(scope="session")
def build_once(session_directory):
    """Return a function that calls `build(directory)` once per `name`, across all pytest-xdist workers."""

    def get_or_build(name, build):
        directory = session_directory / name
        with FileLock(session_directory / f"{name}.lock"):
            if not directory.exists():
                build(directory)
        return directory

    return get_or_build


@pytest.fixture(scope="session")
def tiny_backbone(build_once):
    """The directory of a randomly initialized DINOv2, whose features still separate colors."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=112)
    return build_once("backbone", Dinov2Model(config).save_pretrained)


@pytest.fixture(scope="session")
def tiny_backbones(tmp_path_factory, tiny_backbone):
    """The directories of a tiny DINOv2 and a tiny ResNet."""
    from support.recipes import save_tiny_resnet

    return tiny_backbone, save_tiny_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def shapes_data(tmp_path_factory):
    """A COCO data set of red and blue rectangles, with three splits."""
    root = tmp_path_factory.mktemp("shapes")
    for seed, (split, count) in enumerate({"train": 60, "valid": 40, "test": 20}.items()):
        write_coco(root / split, make_shape_images(count, seed))
    return root


@pytest.fixture(scope="session")
def tiny_train_options(tiny_backbone):
    return {"backbone": tiny_backbone, "size": 112, "device": "cpu"}


@pytest.fixture(scope="session")
def tiny_teachers(build_once):
    """The `mining.teachers` settings for a randomly initialized SAM 2 and SigLIP, with a small vocabulary."""
    from support import pretraining

    return pretraining.get_teacher_settings(build_once("teachers", pretraining.save_tiny_teachers))


@pytest.fixture(scope="session")
def tiny_pretrain_options(tiny_train_options, tiny_teachers):
    from support.pretraining import make_pretraining_recipe

    return tiny_train_options | {"recipe": make_pretraining_recipe(tiny_teachers)}


@pytest.fixture(scope="session")
def pretrained_model(build_once, shapes_data, tiny_pretrain_options):
    """The directory of a tiny transformer model with a namer, pretrained on `shapes_data`.

    `train --from` it needs a recipe with `support.pretraining.TINY_NETWORK`.
    """
    recipe = tiny_pretrain_options["recipe"].changed(calibration={"int8_range_images": 8})
    options = tiny_pretrain_options | {"recipe": recipe, "views": 480}
    return build_once("pretrained-model", lambda path: kindof.pretrain(shapes_data, path, **options))


@pytest.fixture(scope="session")
def shapes_model(build_once, shapes_data, tiny_train_options):
    """The directory of a model trained on `shapes_data`."""
    from support.recipes import NARROW_DECODER

    recipe = kindof.Recipe().changed(
        **NARROW_DECODER, refiner_epochs=1, training={"auto_min_steps": 200, "min_refiner_steps": 30}
    )
    options = tiny_train_options | {"recipe": recipe}
    return build_once("shapes-model", lambda path: kindof.train(shapes_data, path, **options))
