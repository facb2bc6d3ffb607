import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.mining import BELOW, LEFT, RIGHT, TAPM, make_image, make_proposals, make_targets
from support.networks import make_spec
from support.recipes import NARROW_DECODER
from support.samples import make_shape_images, write_coco

import kindof
from kindof.config.mining import MiningConfig
from kindof.data import read_predictions
from kindof.mining import Miner, selection, sources
from kindof.mining.tapm.scoring import add_novelty_scores
from kindof.portable import box_ops as numpy_box_ops
from kindof.training.inputs import read_training_data
from kindof.training.state import TrainingState


def mine_with_novelty_scores(images, source):
    """Mine `images`, whose inputs are their feature maps."""
    mined = selection.select_boxes(images, source, TAPM)
    return add_novelty_scores(mined, images, lambda image: image.load_inputs(), TAPM.tapm, seed=0)


def test_novel_object_has_high_error_and_low_alignment():
    torch.manual_seed(0)
    known_embedding, novel_embedding = torch.randn(2, 16, 1, 1)
    images = []
    for _ in range(60):
        level = 0.3 * torch.randn(16, 8, 8)
        level[:, :, :4] += known_embedding  # the known box, and an unlabelled instance of its class below it
        level[:, :4, 4:] += novel_embedding
        images.append(make_image([level, level]))
    mined = mine_with_novelty_scores(images, lambda _: make_proposals(RIGHT, BELOW))
    _, novel, same_class = (mined.select_rows(torch.arange(start, 180, 3)) for start in range(3))
    assert novel.error.min() > same_class.error.max()
    assert novel.alignment.mean() < same_class.alignment.mean()
    assert novel.knownness.max() < 0.1 < same_class.knownness.mean()
    assert novel.tail.max() > same_class.tail.max() == 0


class IdentityNetwork(torch.nn.Linear):
    """A network whose one feature map is its input."""

    def extract_feature_maps(self, inputs):
        return [inputs]


def make_pattern_images(count, known_class, patterns):
    """Return images whose boxes `LEFT`, `RIGHT` and `BELOW` hold three of five fixed `patterns`."""
    embeddings = torch.randn(5, 16, 1, 1, generator=torch.Generator().manual_seed(0))[patterns]
    images = []
    for index in range(count):
        level = 0.1 * torch.randn(1, 16, 8, 8)
        for embedding, (row, column) in zip(embeddings, [(0, 0), (0, 4), (4, 0)], strict=True):
            level[..., row : row + 4, column : column + 4] += embedding
        image = make_image(level, id=f"{patterns} {index}")
        images.append(replace(image, targets=make_targets(LEFT, classes=[known_class])))
    return images


@pytest.fixture
def build_miner(monkeypatch):
    """A function from images to a miner with TAPM's soft labels, whose proposals are `RIGHT` and `BELOW`."""
    torch.manual_seed(0)
    monkeypatch.setattr(sources, "propose_freesolo", lambda *_: make_proposals(RIGHT, BELOW))
    mining = TAPM.model_dump() | {"proposals": "freesolo", "tapm": {"max_steps": 10, "batch": 8}}
    spec = make_spec(kindof.Recipe().changed(mining=mining))
    return lambda images, exemplars=(): Miner(
        IdentityNetwork(1, 1), spec, images, "", torch.float32, exemplars
    )


def test_gate_has_prototypes_of_previous_classes(build_miner):
    images = make_pattern_images(12, 1, [1, 0, 2])  # `RIGHT` is an unlabelled object of the previous class
    exemplars = make_pattern_images(6, 0, [0, 3, 4])
    without, carried = (build_miner(images, extra).mine_boxes() for extra in ([], exemplars))
    assert torch.equal(carried.boxes, without.boxes)
    _, previous_class, novel = carried.alignment.view(-1, 3).T
    assert previous_class.min() > 0.99
    assert max(without.alignment[1::3].max(), novel.max()) < 0.9


def test_learn_gives_the_miner_replay_images_of_previous_classes(tmp_path):
    images = make_shape_images(12, 1)
    old, new = (read_training_data([write_coco(tmp_path / name, images, [name])]) for name in ("red", "blue"))
    examples = [example for example in old.training_examples if example.sample.labels]
    recipe = kindof.Recipe.load("tapm").changed(incremental={"exemplars_per_extreme": 1})
    spec = make_spec(recipe).model_copy(
        update={"classes": ["red", "blue"], "exemplars": [examples[-1].digest]}
    )
    trainer = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)
    state = TrainingState(SimpleNamespace(network=None), spec, new, trainer, replay_data=old)
    assert [image.digest for image in state.miner._exemplar_images] == [
        examples[-1].digest,
        examples[0].digest,
    ]
    state.select_inputs(state.image_loader, old)  # the replay stage labels the previous classes itself
    assert not state.miner._exemplar_images


def test_held_out_images_are_scored_by_models_that_were_not_fitted_to_them(build_miner):
    images = make_pattern_images(12, 0, [0, 1, 2])
    miner = build_miner(images)
    mined = miner.mine_boxes()
    unlike_images = make_pattern_images(12, 0, [3, 4, 4])
    scored = miner.score_held_out(mined, [images[5], *unlike_images])
    for column, expected in zip(scored[1:], mined[1:], strict=True):
        assert torch.allclose(column[:3], expected[15:18], atol=1e-5)
    assert scored.error[3:][scored.known[3:]].min() > mined.error[mined.known].max()


@pytest.mark.parametrize("config", [MiningConfig(), TAPM])
@pytest.mark.parametrize("boxes", [(), (RIGHT,)])
def test_image_without_proposals_keeps_its_labels(config, boxes):
    images = [make_image([torch.randn(4, 8, 8)]) for _ in range(2)]

    def propose_boxes(image):
        return make_proposals(*boxes) if image is images[0] else make_proposals()

    if config.needs_autoencoder:
        mined = mine_with_novelty_scores(images, propose_boxes)
    else:
        mined = selection.select_boxes(images, propose_boxes, config)
    targets = selection.build_targets(mined, images, config)[1]
    assert (targets.boxes.tolist(), targets.known.tolist()) == ([LEFT], [True])
    assert targets.weights.item() > 0


def test_training_mines_objects_in_unlabelled_images(tiny_train_options, tmp_path):
    data = write_coco(tmp_path / "a", make_shape_images(19, 1))
    unlabelled = write_coco(tmp_path / "b", make_shape_images(6, 2))
    options = {
        "classes": "red",
        "epochs": 12,
        "recipe": kindof.Recipe.load("strict").changed(
            **NARROW_DECODER, head_epochs=1, training={"min_refiner_steps": 30}
        ),
        "unlabelled": [unlabelled, data],
        "show_mined": tmp_path / "mined",
    }
    spec = kindof.train(data, tmp_path / "model", **options, **tiny_train_options).spec
    assert [(part.name, part.images) for part in spec.data] == [("a", 19), ("unlabelled", 6)]
    is_recalled = [
        numpy_box_ops.box_iou(
            np.array([box]), np.array([d.box for d in detections.unknown]).reshape(-1, 4)
        ).max(initial=0)
        > 0.5
        for detections, (_, objects) in zip(
            read_predictions(tmp_path / "mined/mined.jsonl"),
            make_shape_images(19, 1) + make_shape_images(6, 2),
            strict=True,
        )
        for name, box in objects
        if name == "red" and not detections.known
    ]
    assert np.mean(is_recalled) > 0.7  # the unlabelled images' own objects
    assert len(list((tmp_path / "mined").glob("*.jpg"))) == 25


def test_tapm_settings_write_a_report_and_use_the_cache(tiny_train_options, tmp_path, monkeypatch):
    images = [
        (image.resize((480, 360)), [(name, [3 * v for v in box]) for name, box in objects])
        for image, objects in make_shape_images(12, 4)
    ]
    write_coco(tmp_path / "data/train", images[:7], ["red"])  # so only validation has unknown objects
    data = write_coco(tmp_path / "data/valid", images[7:]).parent
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "epochs: 1\nhead_epochs: 1\ntraining: {min_refiner_steps: 2}\n"
        "mining: {proposals: freesolo, soft_labels: tail, gate: yes, self_training: true}"
    )
    options = {
        "classes": "red",
        "recipe": recipe,
        "show_mined": tmp_path / "mined",
        "overwrite": True,
        **tiny_train_options,
    }
    assert kindof.train(data, tmp_path / "model", **options).spec.recipe.epochs == 1
    rates = json.loads((tmp_path / "mined/error_rates.json").read_text())
    assert [row["fka"] for row in rates] == sorted(row["fka"] for row in rates)
    assert {path.name for path in (tmp_path / "mined").glob("*.png")} == {
        "reliability.png",
        "decision_plane.png",
    }
    expected = (tmp_path / "model/model.safetensors").read_bytes()
    monkeypatch.setattr(sources, "propose_freesolo", lambda *_: pytest.fail("the cached boxes were not used"))
    kindof.train(data, tmp_path / "model", **options | {"show_mined": None})
    assert (tmp_path / "model/model.safetensors").read_bytes() == expected
