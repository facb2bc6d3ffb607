from types import SimpleNamespace

import pytest

from kindof import Recipe
from kindof.training.inputs import TrainingData
from kindof.training.pipeline import build_pipeline, run_stages
from kindof.training.stages.boxes import TrainBoxDecoder
from kindof.training.state import Stage

EMPTY_DATA = TrainingData([], [], {}, [], [], [], [])
CACHED_STAGES = ["features", "mining", "box head with mined boxes", "queries", "TARO head"]


def build_stages(name, *, is_pretrained=False, is_incremental=False, has_replay=False, **settings):
    state = SimpleNamespace(
        recipe=Recipe.load(name).changed(**settings).resolve_epochs(1),
        spec=SimpleNamespace(lessons=int(is_incremental)),
        data=EMPTY_DATA,
        replay_data=EMPTY_DATA if has_replay else None,
        previous=SimpleNamespace(spec=SimpleNamespace(classes=["cat"])) if is_incremental else None,
        is_pretrained=is_pretrained or is_incremental,
    )
    return build_pipeline(state)


def list_stage_ids(name, **options):
    return [stage.id for stage in build_stages(name, **options)]


def test_only_training_from_scratch_has_warm_up():
    from_scratch = list_stage_ids("strict")
    assert from_scratch[1:3] == ["refiner", "box head"]
    assert list_stage_ids("strict", is_pretrained=True) == from_scratch[:1] + from_scratch[3:]


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_box_decoder_stages_sum_to_recipe_epochs(is_pretrained):
    stages = build_stages("strict", is_pretrained=is_pretrained, epochs=7)
    assert sum(stage.epochs for stage in stages if isinstance(stage, TrainBoxDecoder)) == 7


def test_unfrozen_recipe_fine_tunes_after_cached_stages():
    stage_ids = list_stage_ids("unfrozen", is_pretrained=True)
    assert stage_ids[:5] == CACHED_STAGES
    assert stage_ids[-5:] == ["images", "mining", "model", "image exemplars", "calibration"]


@pytest.mark.parametrize("name", ["taro", "prob", "tapm"])
def test_paper_recipe_uses_no_cached_stage(name):
    stage_ids = list_stage_ids(name)
    assert "model" in stage_ids
    assert "features" not in stage_ids


@pytest.mark.parametrize("name", ["strict", "transformer"])
def test_learning_from_feature_memory_only_fits_probes(name):
    assert list_stage_ids(name, is_incremental=True) == ["probes", "validation"]


def test_frozen_model_without_memory_is_retrained():
    assert list_stage_ids("strict", is_incremental=True, has_replay=True, head="prob")[:5] == CACHED_STAGES


@pytest.mark.parametrize("has_replay", [False, True])
def test_replay_stage_requires_replay_data(has_replay):
    stage_ids = list_stage_ids("taro", is_incremental=True, has_replay=has_replay)
    assert ("model on its memory" in stage_ids) == has_replay


def test_distillation_precedes_each_fine_tuning_round_of_learn():
    assert "distillation" not in list_stage_ids("tapm", schedule={"distil": True})
    stage_ids = list_stage_ids("tapm", is_incremental=True, schedule={"distil": True})
    students = [
        stage_ids[index + 1] for index, stage_id in enumerate(stage_ids) if stage_id == "distillation"
    ]
    assert students == ["model", "model with its own boxes"]


def test_all_stages_are_set_up_before_first_checkpoint():
    events = []

    class RecordingStage(Stage):
        id = "recording"

        def set_up(self, state):
            events.append("set up")

        def run(self, state):
            events.append("run")

    trainer = SimpleNamespace(start_run=lambda: events.append("checkpoint"))
    run_stages([RecordingStage(), RecordingStage()], SimpleNamespace(trainer=trainer))
    assert events == ["set up", "set up", "checkpoint", "run", "run"]
