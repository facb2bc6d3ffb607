"""Probes on synthetic queries: each kind of object is a Gaussian cluster of embeddings."""

from types import SimpleNamespace

import pytest
import torch
from support.networks import make_targets
from support.transformer import make_transformer_spec

from kindof import Recipe
from kindof.config.transformer import ProbeConfig, TransformerConfig
from kindof.heads.probes import add_probe_scores
from kindof.model.module import Model
from kindof.networks import QueryLayout
from kindof.taxonomy import Taxonomy
from kindof.training.incremental.probe_fitting import ProbeFitter, ProbeTask, minimize_loss, unpack_rows
from kindof.training.incremental.proposal_tuning import list_labels_to_tune
from kindof.training.incremental.prototypes import Whitening, estimate_unseen_product, fit_discriminant
from kindof.training.incremental.query_rows import QueryRows, label_queries
from kindof.training.incremental.regrouping import refit_moved_nodes
from kindof.training.initialization import extend_model, extend_spec
from kindof.training.inputs import TrainingData

WIDTH = 64
CAT, CAR, FOX, BACKGROUND = range(4)
CENTERS = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)) * torch.tensor(
    [[1], [1], [1], [0]]
)


def make_rows(kind, count, label=-1, quality=0.5, is_stored=False):
    """Return `count` queries on objects of `kind`, each in its own image."""
    labels = torch.full((count,), label)
    scores = torch.tensor([torch.tensor(quality).log(), 0, 0]).expand(count, -1)
    image_indices = torch.full((count,), -1) if is_stored else torch.arange(count)
    embeddings = CENTERS[kind] + torch.randn(count, WIDTH)
    ones = torch.ones(count)
    return QueryRows(embeddings, scores, labels, labels, labels * 0, labels >= 0, image_indices, ones, ones)


def extend_tiny_model(taxonomy=None, bias=0, name="fox"):
    """Return an untrained model of cat and car, a copy with a probe for fox, and that copy's node sources."""
    torch.manual_seed(0)
    spec = make_transformer_spec()
    previous = Model.build(spec)
    previous.head.classifier.output.bias.data += bias
    data = TrainingData([name], [3], {}, [], [], [], [])
    return previous, *extend_model(previous, spec, extend_spec(spec, data, taxonomy, spec.recipe))


def learn_fox(box_count, quality=0.5, hidden_count=0, **settings):
    previous, model, _ = extend_tiny_model(bias=4)  # so that it calls a fox a cat or a car
    rows = QueryRows.concatenate(
        [
            *(make_rows(kind, 50, kind, is_stored=True) for kind in (CAT, CAR)),
            make_rows(BACKGROUND, 500, quality=0.2, is_stored=True),
            make_rows(FOX, hidden_count, is_stored=True),
            make_rows(FOX, box_count, FOX, quality),
            make_rows(BACKGROUND, 100, quality=0.05),
        ]
    )
    task = ProbeTask(0, FOX, torch.ones_like(rows.is_best), 0, None)
    ProbeFitter(model, rows, [task], ProbeConfig(**settings)).fit()
    return previous, model


@torch.no_grad()
def score_class(model, rows, class_index):
    """Return the score that the post-processor gives `class_index` on each of `rows`."""
    outputs = model.score_queries(unpack_rows(model, rows))
    class_scores = outputs.nodes[0, :, : model.head.classes]
    return class_scores[:, class_index] * outputs.known[0] / class_scores.amax(dim=1)


def test_probe_scores_follow_a_worked_example():
    logits = torch.tensor([[0.4], [0.75]]).logit()
    head_scores = torch.tensor([0.8, 0, 0.5]).expand(2, -1)  # an old class, the label, and its group
    expected = torch.tensor([[0.8, 0.4, 0.5 + 0.5 * 0.4], [0.4, 0.75, 0.25 + 0.75 * 0.75]])
    torch.testing.assert_close(add_probe_scores(head_scores, logits, torch.tensor([[0.0, 1, 1]])), expected)


def test_new_class_is_detected_and_old_scores_do_not_change():
    previous, model = learn_fox(10)
    assert (score_class(model, make_rows(FOX, 200), FOX) > 0.4).float().mean() > 0.8
    for kind in (CAT, CAR):
        rows = make_rows(kind, 200)
        is_equal = torch.isclose(score_class(model, rows, kind), score_class(previous, rows, kind), rtol=1e-3)
        assert is_equal.float().mean() > 0.98


def test_one_box_gives_lower_scores_than_ten_and_no_false_detection():
    models = [learn_fox(count)[1] for count in (1, 10)]
    one_box, ten_boxes = (score_class(model, make_rows(FOX, 200), FOX).mean() for model in models)
    background_scores = score_class(models[0], make_rows(BACKGROUND, 500), FOX)
    assert background_scores.quantile(0.99) < one_box < ten_boxes - 0.1
    assert background_scores.max() < 0.4


def test_unlabelled_objects_of_the_class_in_the_memory_are_not_negatives():
    def compute_recall(**settings):
        _, model = learn_fox(10, hidden_count=60, **settings)
        return (score_class(model, make_rows(FOX, 200), FOX) > 0.4).float().mean()

    assert compute_recall() > 0.5 > 0.25 > compute_recall(stored_negative_limit=100)


def test_class_is_detected_although_the_network_gives_it_a_low_quality():
    _, model = learn_fox(30, quality=0.02)
    assert score_class(model, make_rows(FOX, 200, quality=0.02), FOX).median() > 0.4


def test_unlabelled_detections_of_an_old_class_are_not_negatives():
    previous, model, _ = extend_tiny_model(bias=6, name="cat")
    parts = [make_rows(CAT, 20, CAT, is_stored=True), make_rows(CAT, 5, CAT), make_rows(CAT, 100)]
    rows = QueryRows.concatenate(parts)
    ProbeFitter(model, rows, [ProbeTask(0, CAT, torch.ones_like(rows.is_best), 0, None)], ProbeConfig()).fit()
    rows = make_rows(CAT, 100)
    assert score_class(model, rows, CAT).mean() > score_class(previous, rows, CAT).mean() - 0.02


@torch.no_grad()
def test_regrouping_keeps_the_class_scores():
    previous, model, sources = extend_tiny_model(Taxonomy({"pet": ["cat"], "other": ["car", "fox"]}), bias=3)
    rows = make_rows(BACKGROUND, 600)
    refit_moved_nodes(model.head, previous.head, sources, rows.embeddings, step_count=80)
    queries = unpack_rows(model, make_rows(BACKGROUND, 100))
    before, after = (item.head(queries).log_scores[..., :2] for item in (previous, model))
    assert (before - after).abs().mean() < 0.05


def test_minimum_equals_ridge_regression():
    torch.manual_seed(0)
    inputs = torch.randn(50, 3)
    targets = torch.randn(50, 1)
    deviations = torch.tensor([0.1, 1, 2])
    expected = torch.linalg.solve(inputs.T @ inputs + (deviations**-2).diag(), inputs.T @ targets).T
    actual = minimize_loss(lambda y, rows: (y - targets[rows]).square().sum() / 2, inputs, deviations, 1, 50)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_whitening_decorrelates_and_folds_into_a_layer():
    torch.manual_seed(0)
    features = torch.randn(500, 3) @ torch.tensor([[1.0, 0.5, 0], [0, 2, 1], [0, 0, 0.5]]) + 3
    whitening = Whitening.fit(features, torch.ones(500), shrinkage=0)
    whitened = whitening.apply(features)
    torch.testing.assert_close(whitened.T.cov(correction=0), torch.eye(3), atol=1e-3, rtol=0)
    weights, biases = whitening.fold_into(torch.eye(3), torch.ones(3))
    torch.testing.assert_close(features @ weights.T + biases, whitened + 1, atol=1e-3, rtol=0)


def test_unseen_product_leaves_out_each_example_and_discounts_its_image():
    config = ProbeConfig(prior_pairs=2, prior_correlation=0.5, same_image_correlation=0.5)
    examples = torch.tensor([[1.0], [2], [3]])
    expected = (2 * (3 + 6) + 0.5 * 2 * 2 + 2 * 0.5 * 14 / 3) / (6 + 2)
    assert estimate_unseen_product(examples, torch.tensor([7, 7, 9]), config) == pytest.approx(expected)


def test_name_improves_a_discriminant_only_if_it_describes_the_examples():
    torch.manual_seed(0)
    background = torch.randn(3000, WIDTH)
    example = make_rows(FOX, 1).embeddings

    def compute_alignment(text_scores):
        result = fit_discriminant(example, torch.zeros(1), background, text_scores, ProbeConfig())
        return torch.cosine_similarity(result.weight, CENTERS[FOX], dim=0).item()

    assert compute_alignment(background @ CENTERS[FOX]) > compute_alignment(None) + 0.1
    assert compute_alignment(background @ -CENTERS[FOX]) == pytest.approx(compute_alignment(None), abs=1e-4)


def test_queries_are_labelled_as_best_duplicate_part_or_background():
    boxes = torch.tensor(
        [[[0.1, 0.1, 0.4, 0.5], [0.1, 0.1, 0.4, 0.45], [0.1, 0.1, 0.2, 0.2], [0.6, 0, 1, 0.3]]]
    )
    embeddings = torch.arange(4.0)[None, :, None]
    scores = torch.full((1, 4, 1), -1.0)
    queries = QueryLayout(("log_quality",), 1).unpack_queries(boxes, embeddings, scores, scores[..., 0] < 0)
    rows = label_queries(queries, torch.ones(1, 4), 0, make_targets(1), 3, TransformerConfig())
    assert rows.embeddings[:, 0].tolist() == [0, 1, 2, 3]
    assert rows.is_best.tolist() == [True, False, False, False]
    assert (rows.labels.tolist(), rows.near_labels.tolist()) == ([0, 0, -1, -1], [0, 0, 0, -1])
    assert not label_queries(
        queries, torch.ones(1, 4), 0, make_targets(0), 3, TransformerConfig()
    ).is_best.any()


def test_probe_does_not_take_the_detections_of_an_old_class_in_the_new_images():
    def make_look_alikes(count, label=-1):
        rows = make_rows(FOX, count, label)
        return rows._replace(embeddings=rows.embeddings + (label < 0) * 0.25 * CENTERS[CAT])

    def compute_taken_fraction(**settings):
        _, model, _ = extend_tiny_model(bias=6)
        background = make_rows(BACKGROUND, 500, quality=0.2, is_stored=True)
        rows = QueryRows.concatenate([background, make_look_alikes(100, FOX), make_look_alikes(200)])
        task = ProbeTask(0, FOX, torch.ones_like(rows.is_best), 0, None)
        ProbeFitter(model, rows, [task], ProbeConfig(**settings)).fit()
        log_scores = model.head(unpack_rows(model, make_look_alikes(200))).log_scores
        return (log_scores[0, :, : model.head.classes].argmax(dim=1) == FOX).float().mean()

    assert compute_taken_fraction() < 0.3 < 0.5 < compute_taken_fraction(detection_weight=0)


@pytest.mark.parametrize(
    ("recipe_name", "hit_count", "unknown_score", "few_shot_weight", "expected"),
    [
        ("strict", 6, 0.5, 0.9, []),
        ("strict", 5, 0.5, 0.9, [FOX]),
        ("strict", 10, 0.05, 0.9, [FOX]),
        ("strict", 10, 0.5, 0.5, [FOX]),
        ("transformer", 6, 0.05, 0, []),
        ("transformer", 5, 0.5, 0, [FOX]),
    ],
)
def test_proposals_are_tuned_only_if_needed(recipe_name, hit_count, unknown_score, few_shot_weight, expected):
    targets = SimpleNamespace(boxes=torch.tensor([[0.0, 0, 1, 1]] * 10), classes=torch.full((10,), FOX))
    state = SimpleNamespace(
        recipe=Recipe.load(recipe_name),
        spec=SimpleNamespace(few_shot_weights=[0, 0, few_shot_weight]),
        inputs=SimpleNamespace(size=100),
        targets={"example": targets},
    )
    views = [SimpleNamespace(tiles=[SimpleNamespace(example="example")])]
    rows = make_rows(FOX, hit_count, FOX)._replace(unknown_scores=torch.full((hit_count,), unknown_score))
    assert list_labels_to_tune(state, views, rows) == expected
