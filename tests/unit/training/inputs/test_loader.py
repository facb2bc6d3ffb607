import pytest
import torch
from support.samples import make_shape_images, write_coco

from kindof import KindofError
from kindof.config import Preprocessing
from kindof.config.inputs import AugmentationConfig
from kindof.training.inputs import ImageLoader, SampleIndex, View, build_image_targets, read_training_data

ITEMS = [SampleIndex(index % 3, seed=index) for index in range(6)]


@pytest.fixture
def data(tmp_path):
    return read_training_data([write_coco(tmp_path / "data", make_shape_images(3, seed=0))])


def load_batches(data, shards):
    loader = ImageLoader(Preprocessing(size=56), "cpu", AugmentationConfig(colour=0.3))
    views = [View.from_example(example) for example in data.all_examples]
    targets = {example: build_image_targets(example, data.classes) for example in data.all_examples}
    return list(loader.iterate_batches(views, targets, iter(shards), torch.float32))


def test_augmented_sample_depends_on_its_seed_and_not_on_its_shard(data):
    (batch,) = load_batches(data, [ITEMS])
    single_batches = load_batches(data, [[item] for item in ITEMS])
    assert batch.seeds == [item.seed for item in ITEMS]
    for image, targets, single in zip(batch.inputs, batch.targets, single_batches, strict=True):
        assert torch.equal(image, single.inputs[0])
        assert torch.equal(targets.boxes, single.targets[0].boxes)
    assert not torch.equal(batch.inputs[0], batch.inputs[3])


def test_loading_does_not_advance_the_global_generator(data):
    expected = torch.get_rng_state()
    load_batches(data, [ITEMS])
    assert torch.equal(torch.get_rng_state(), expected)


def test_unreadable_image_raises_a_one_line_error(data):
    path = data.all_examples[1].sample.path
    path.unlink()
    with pytest.raises(KindofError, match=path.name) as raised:
        load_batches(data, [ITEMS])
    assert "\n" not in str(raised.value)
