import numpy as np
import pytest
import torch
from support.samples import CLASS_COLORS, make_shape_images, write_coco, write_files

from kindof import Recipe
from kindof.networks.backbones.features import COLOR_CHANNELS
from kindof.networks.build import resolve_backbone
from kindof.training.inputs import FeatureCache, View, build_image_targets, plan_views, read_training_data

RECIPE = Recipe()


@pytest.fixture
def examples(tmp_path):
    return read_training_data([write_coco(tmp_path / "data", make_shape_images(12, seed=5))]).training[0]


@pytest.fixture
def views(examples):
    return plan_views(examples, RECIPE.mosaics, RECIPE.seed, RECIPE.inputs)


def test_feature_cache_respects_budget_without_changing_features(views, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path))
    cache = FeatureCache(resolve_backbone(str(tiny_backbone)), 112, "cpu", budget_gb=1e-4)
    uncached = cache.load(views, torch.float32)
    exact = cache.encode_pixels(views[0].render(112))[0]
    assert ((uncached[0] - exact).abs() <= (exact.amax(0) - exact.amin(0)) / 500 + 1e-5).all()

    for subset in (views[:20], views[20:]):  # the second call must evict entries
        cache.prepare(subset)
        entries = list((tmp_path / "features").iterdir())
        assert 0.5e5 < sum(entry.stat().st_size for entry in entries) <= 1e5
    entries[0].write_bytes(entries[0].read_bytes()[::-1])
    entries[1].write_bytes(b"")
    assert torch.equal(cache.load(views, torch.float32), uncached)


def test_feature_cache_stores_no_color_channels(views, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path / "cache/features", {f"{'0' * 32}.kindof": "an entry of version 0.1.0"})
    backbone = resolve_backbone(str(tiny_backbone))
    views = views[-2:]
    cold_cache = FeatureCache(backbone, 112, "cpu", budget_gb=1)
    cold_cache.prepare(views)
    expected = cold_cache.load(views, torch.float32)
    _, row_count, channel_count = expected.shape
    entry_bytes = (8 + row_count) * (channel_count - COLOR_CHANNELS) + 4
    assert [path.stat().st_size for path in tmp_path.glob("cache/features/*")] == [entry_bytes] * 2

    rendered = []
    render_view = View.render
    monkeypatch.setattr(View, "render", lambda view, size: rendered.append(view) or render_view(view, size))
    warm_cache = FeatureCache(backbone, 112, "cpu", budget_gb=1)
    warm_cache.prepare(views)
    without_colors = warm_cache.load_without_colors(views, torch.float32)
    assert torch.equal(without_colors[..., :-COLOR_CHANNELS], expected[..., :-COLOR_CHANNELS])
    assert not rendered
    for cache in cold_cache, warm_cache, warm_cache:
        assert torch.equal(cache.load(views, torch.float32), expected)
    assert rendered == views


def test_mosaic_boxes_cover_their_objects(examples, views):
    image_targets = {example: build_image_targets(example, ["red", "blue"]) for example in examples}
    for view in views:
        pixels = view.render(224)
        targets = view.transform_targets(image_targets, 224, RECIPE.inputs)
        assert len(targets.boxes) == 2 * len(view.tiles)
        for (x1, y1, x2, y2), class_index in zip(
            (targets.boxes * 224).round().int(), targets.classes, strict=True
        ):
            color = np.median(pixels[y1:y2, x1:x2], axis=(0, 1))
            assert color.tolist() == pytest.approx([*CLASS_COLORS.values()][class_index], abs=12)


def test_validation_split_keeps_near_duplicates_together(tmp_path):
    originals = make_shape_images(30, seed=7)
    copies = [(image.point(lambda value: value + 3), objects) for image, objects in originals]
    data = read_training_data([write_coco(tmp_path / "data", originals + copies)])
    indices = {int(example.sample.path.stem) for example in data.validation}
    assert 6 <= len(indices) <= 12
    assert indices == {(index + 30) % 60 for index in indices}
