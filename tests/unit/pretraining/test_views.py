"""Worked examples of crops, mosaics and sampling."""

import numpy as np
import pytest
import torch
from PIL import Image

from kindof import KindofError
from kindof.config.pretraining import ViewsConfig
from kindof.networks.transformer.matching import MINED
from kindof.pretraining import views

CONFIG = ViewsConfig(background_fraction=0)


def make_table(*rows):
    return np.array(rows, np.float32).reshape(-1, 7)


def render_batch(path, table, grid_weights, config=CONFIG):
    pools = views.build_pools([[views.TrainingImage(path, table, np.array([True, False]))]], [], config)
    return views.ViewBatches(pools, 12, config)[views.BatchPlan([(0, i) for i in range(6)], 96, grid_weights)]


def test_flipped_crop_moves_boxes_into_its_cell_and_drops_mostly_hidden_ones():
    table = make_table(
        [0.1, 0.2, 0.3, 0.6, 0, 1, 7],
        [0.425, 0, 0.675, 1, 1, 1, 8],  # 30% visible, which keeps a labelled box without its embedding
        [0.425, 0, 0.675, 1, MINED, 0.5, 9],
    )
    transformed = views.transform_table(
        table, np.array([0.5, 0, 0, 1]), np.array([50, 0, 100, 50]), 100, CONFIG
    )
    expected = make_table([0.7, 0.1, 0.9, 0.3, 0, 1, 7], [0.5, 0, 0.575, 0.5, 1, 1, views.NO_EMBEDDING])
    np.testing.assert_allclose(transformed, expected, atol=1e-6)


@pytest.mark.parametrize("grid_weights", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_boxes_cover_their_objects_and_crowds_become_ignore_regions(tmp_path, grid_weights):
    image = Image.new("RGB", (200, 100))
    image.paste("white", (60, 30, 110, 80))
    image.save(tmp_path / "a.png")
    table = make_table([0.3, 0.3, 0.55, 0.8, 0, 1, 3], [0.5, 0, 1, 0.6, views.IGNORED, 1, -1])
    batch = render_batch(tmp_path / "a.png", table, grid_weights)
    targets = batch.targets
    assert (targets.boxes.shape, targets.ignore.shape) == ((6, 12, 4), (6, 8, 4))
    assert set(targets.classes.unique().tolist()) == {0, MINED}
    assert targets.ignore.any()
    assert targets.labelled.tolist() == [[True, False]] * 6
    for pixels, boxes, weights in zip(batch.pixels, targets.boxes, targets.weights, strict=True):
        for x0, y0, x1, y1 in (96 * boxes[weights > 0]).round().int().tolist():
            assert pixels[y0:y1, x0:x1].float().mean() > 200


@pytest.mark.parametrize("class_index", [0, MINED, views.IGNORED])
def test_background_view_has_no_target_and_shows_no_object(tmp_path, class_index):
    image = Image.new("RGB", (200, 100), "blue")
    image.paste("red", (64, 34, 106, 76))
    image.save(tmp_path / "a.png")
    table = make_table([0.3, 0.3, 0.55, 0.8, class_index, 0.5, -1])
    batch = render_batch(tmp_path / "a.png", table, (1, 1, 0), ViewsConfig(background_fraction=1))
    assert not batch.targets.weights.any()
    assert batch.pixels.reshape(-1, 3).unique(dim=0).tolist() == [[0, 0, 255]]


def test_background_view_of_an_image_that_an_object_fills_is_plain_gray(tmp_path):
    table = make_table([0, 0, 1, 1, 0, 1, -1])
    batch = render_batch(tmp_path / "unread.png", table, (1, 0, 0), ViewsConfig(background_fraction=1))
    assert [len(pixels.unique()) for pixels in batch.pixels] == [1] * 6


def test_unreadable_image_is_returned_as_an_error(tmp_path):
    assert isinstance(render_batch(tmp_path / "missing.png", make_table(), (1, 0, 0)), KindofError)


def test_images_of_rare_classes_are_repeated_up_to_three_times():
    common, rare, rarest = (make_table([0, 0, 1, 1, index, 1, -1]) for index in range(3))
    factors = views.compute_repeat_factors([rarest, *[rare] * 10, *[common] * 988, make_table()], CONFIG)
    assert factors[[0, 1, 11, -1]].tolist() == pytest.approx([3, 2, 1, 1])


@pytest.mark.parametrize(
    ("mined_count", "expected"),
    [(0, {False: 1}), (1, {True: 0.35, False: 0.65}), (8, {True: 0.8, False: 0.2})],
)
def test_mined_images_get_their_share_of_the_views_and_at_least_the_minimum(mined_count, expected):
    table = make_table([0, 0, 1, 1, 0, 1, -1])
    images = [views.TrainingImage("a.png", table, np.ones(1, bool), i < mined_count) for i in range(10)]
    pools = views.build_pools([images], [], ViewsConfig(unlabelled_fraction=0))
    assert {pool.images[0].is_complete: pool.weight for pool in pools} == pytest.approx(expected)
    assert sum(len(pool.images) for pool in pools) == 10


def test_views_of_unmined_images_are_incomplete_and_never_background(tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    config = ViewsConfig(background_fraction=1)
    image = views.TrainingImage(
        tmp_path / "a.png", make_table([0, 0, 1, 1, 0, 1, -1]), np.ones(1, bool), False
    )
    batches = views.ViewBatches(views.build_pools([[image]], [], config), 12, config)
    targets = batches[views.BatchPlan([(0,), (1,)], 96, (1, 0, 0))].targets
    assert targets.is_complete.tolist() == [False, False]
    assert targets.weights.sum(dim=1).tolist() == [1, 1]


def test_labelling_order_has_rare_classes_early_and_the_data_sets_in_proportion():
    common, rare = (make_table([0, 0, 1, 1, index, 1, -1]) for index in range(2))
    order = views.sample_image_order([[rare] * 40 + [common] * 3960, [], [make_table()] * 1000], CONFIG, 0)
    assert sorted(order) == list(range(5000))
    prefix = np.array(order[:1250])
    assert (prefix >= 4000).sum() == 250
    # A rare image has 4 times the weight: 40 * (1 - 0.754**4) = 27 are expected, and 10 without weights.
    assert 20 <= (prefix < 40).sum() <= 34


def test_median_noise_keeps_colors_and_low_noise_gives_gray():
    pixels = torch.tensor([200, 100, 0], dtype=torch.uint8).expand(2, 1, 1, 3)
    noise = torch.tensor([[0.5] * 5, [0.5, 0.5, 0.5, 0, 0.5]])
    assert views.jitter_colors(pixels, noise, CONFIG).flatten(1).tolist() == [[200, 100, 0], [100, 100, 100]]
