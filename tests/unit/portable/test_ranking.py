"""NMS, the papers' ranking strategy, and the selection of a strategy by the stored config."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
import pytest
from support.postprocessing import LEFT, RIGHT, SPEC, make_outputs, make_query, postprocess_queries

from kindof import KindofError
from kindof.config.model_spec import ModelSpec
from kindof.portable.box_ops import non_max_suppression
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import DecisionRules, PaperRanking, RankedBoxes, RankingStrategy, RuleRanking


@pytest.mark.parametrize(("max_count", "expected"), [(None, [1, 3]), (1, [1])])
def test_suppressed_candidate_suppresses_nothing(max_count, expected):
    scores = np.array([0.5, 0.9, 0.7, 0.6])
    keep_indices = non_max_suppression(scores, lambda index: abs(np.arange(4) - index) == 1, max_count)
    assert keep_indices.tolist() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"labels": "one"}, [(0, 0, 0.9), (1, 0, 0.6), (2, -1, 0.3)]),
        ({"labels": "every"}, [(0, 0, 0.9), (1, 0, 0.6), (0, 1, 0.5), (2, -1, 0.3), (1, -1, 0.2)]),
        (
            {"labels": "every", "nms": 0.5, "known_cut": 0.05, "unknown_cut": 0.01},
            [(0, 0, 0.9), (0, 1, 0.5), (2, -1, 0.3), (1, -1, 0.2)],
        ),
    ],
)
def test_paper_ranking_selects_queries_and_classes(settings, expected):
    outputs = make_outputs(
        make_query((0, 0, 0.1, 0.1), known=0.9, unknown=0.1, dog=0.9, car=0.5),
        make_query((0, 0, 0.1, 0.09), known=0.6, unknown=0.2, dog=0.6, car=0.1),
        make_query((0.2, 0.2, 0.3, 0.3), known=0.04, unknown=0.3, dog=0.04),
    )
    rules = DecisionRules(known=0, unknown=0, leaf=0.1, sure_leaf=0.1, dismisses=False, novelty=[0, 0])
    ranked = PaperRanking(max_detections=5, **settings).rank_boxes(outputs, np.ones(3, bool), rules, False)
    scores = ranked.scores.astype(float).round(3)
    assert list(zip(ranked.query_indices, ranked.class_indices, scores, strict=True)) == expected


def test_paper_ranking_displays_one_box_per_object():
    spec = SPEC.model_copy(update={"postprocess": PostprocessConfig(ranking=PaperRanking())})
    queries = make_query(dog=0.9), make_query(known=0.8, dog=0.8)
    assert len(postprocess_queries(*queries, spec=spec)) == 1
    assert len(postprocess_queries(*queries, threshold=0, spec=spec)) == 2


def test_new_strategy_inherits_thresholds_and_labels():
    @dataclass(frozen=True, kw_only=True)
    class AllUnknownRanking(RankingStrategy):
        name: Literal["all-unknown"] = "all-unknown"

        def rank_boxes(self, outputs, has_area, rules, for_display):
            indices = np.flatnonzero(has_area)
            return RankedBoxes(indices, np.full_like(indices, -1), outputs.unknown[indices], indices < 0)

    spec = SPEC.model_copy(update={"postprocess": PostprocessConfig(ranking=AllUnknownRanking())})
    detections = postprocess_queries(make_query(LEFT, dog=0.9), make_query(RIGHT, unknown=0.1), spec=spec)
    assert [(detection.label, detection.known) for detection in detections] == [("animal", False)]


@pytest.mark.parametrize("ranking", [RuleRanking(edge_margin=0.1), PaperRanking(labels="every", nms=0.5)])
def test_config_round_trips_through_model_json_and_plain_json(tmp_path, ranking):
    config = PostprocessConfig(ranking=ranking, small_box_factor=3)
    SPEC.model_copy(update={"postprocess": config}).save(tmp_path)
    assert ModelSpec.load(tmp_path).postprocess == config
    assert PostprocessConfig.from_dict(json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ranking": {"name": "random"}}, "unknown name 'random'; choose from: rules, paper"),
        ({"ranking": {"name": "paper", "edge_margin": 0}}, "unknown setting 'edge_margin'"),
        ({"ranking": {"name": "paper", "labels": "all"}}, "labels must be one of"),
        ({"ranking": {"same_box_iou": 2}}, "same_box_iou must be of type float from 0 to 1, not 2"),
        ({"ranking": {"max_detections": 1.5}}, "max_detections must be of type int"),
        ({"ranking": "paper"}, "expected a mapping"),
        ({"tiling": {"zoom_step": 1}}, "zoom_step must be"),
        ({"small_box_factor": "2"}, "small_box_factor must be"),
    ],
)
def test_invalid_stored_setting_is_rejected(tmp_path, values, message):
    (tmp_path / "model.json").write_text(json.dumps(SPEC.model_dump(mode="json") | {"postprocess": values}))
    with pytest.raises(KindofError, match=message):
        ModelSpec.load(tmp_path)
