"""The selection and the order of the training stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kindof.config import ModelSpec
from kindof.config.training import Schedule
from kindof.model.files import InheritedArtifacts, write_model
from kindof.system import distributed
from kindof.training.incremental.feature_exemplars import SelectFeatureExemplars
from kindof.training.incremental.image_replay import SelectImageExemplars, UseReplayImages
from kindof.training.incremental.probe_learning import LearnProbes
from kindof.training.inputs import TrainingData, exclude_examples
from kindof.training.runtime_files import write_runtime_files
from kindof.training.stages.boxes import TrainBoxDecoder, TrainRefiner
from kindof.training.stages.calibrate import Calibrate, CalibrateJointScores, Validate
from kindof.training.stages.distill import DistillLabels
from kindof.training.stages.finetune import Finetune
from kindof.training.stages.head import BiasFewShotClasses, GatherQueries, TrainHead
from kindof.training.stages.joint import TrainJointly
from kindof.training.stages.mine import MineBoxes
from kindof.training.stages.prepare import CacheFeatures, UseImages
from kindof.training.state import Stage, TrainingState

# Each id mines once per run, so fine-tuning reuses the boxes that the cached stages mined.
_MINING = MineBoxes("mining")
_SELF_TRAINING_MINING = MineBoxes("self-training mining", self_training=True)


# A stage's id seeds its batches, so renaming one (such as "model on its memory") changes the trained weights.
def build_pipeline(state: TrainingState) -> list[Stage]:
    """Return the stages for the recipe, the network and the previous model in `state`."""
    recipe = state.recipe
    schedule = recipe.schedule
    if state.previous and recipe.has_feature_memory:
        return [LearnProbes(), Validate()]
    if recipe.has_query_decoder:
        return _build_joint_stages(state)
    if state.previous is None:
        stages = _build_cached_stages(state, state.data) if recipe.has_box_decoder else []
        if schedule:
            stages += [
                UseImages(),
                *_build_finetune_stages(state, schedule),
                SelectImageExemplars(),
                Calibrate(),
            ]
        return stages
    if schedule is None:  # without a feature memory, retrain on the old and the new data
        return _build_cached_stages(state, _concatenate_data(state.data, state.replay_data))
    stages = [*_build_finetune_stages(state, schedule), SelectImageExemplars()]
    if state.replay_data:
        task = schedule.get_task(state.spec.lessons)
        replay = Finetune("model on its memory", task.replay or task.train)
        stages += [UseReplayImages(), MineBoxes("replay mining"), replay]
    return [*stages, Calibrate()]


def _build_joint_stages(state: TrainingState) -> list[Stage]:
    """Return the stages that tune the network and the head jointly."""
    epochs = state.recipe.box_epoch_count
    stages = [CacheFeatures(), _MINING, TrainJointly("network and head", epochs)]
    if state.recipe.mining.self_training:
        epochs_again = epochs * state.recipe.training.self_training_fraction
        stages += [_SELF_TRAINING_MINING, TrainJointly("network with its own boxes", epochs_again)]
    stages += [BiasFewShotClasses(), CalibrateJointScores(keeps_unknowns=True)]
    return [*stages, GatherQueries(), SelectFeatureExemplars()]


def _build_cached_stages(state: TrainingState, data: TrainingData) -> list[Stage]:
    recipe = state.recipe
    stages: list[Stage] = [CacheFeatures(data)]
    epochs: float = recipe.box_epoch_count
    if not state.is_pretrained:  # a pretrained network can mine at once, and a warm-up would make it forget
        warm_up_epochs = epochs * recipe.training.warm_up_fraction
        stages += build_warm_up_stages(state, warm_up_epochs)
        epochs -= warm_up_epochs
    stages += [*build_mining_stages(state, epochs), GatherQueries(), TrainHead()]
    if recipe.has_frozen_features:
        stages.append(BiasFewShotClasses())
    stages.append(Calibrate())
    if recipe.has_feature_memory:
        stages.append(SelectFeatureExemplars())
    return stages


def build_warm_up_stages(state: TrainingState, epochs: float) -> list[Stage]:
    """Return the stages that train for `epochs` on labelled boxes only, before mining."""
    decoder_stage = TrainBoxDecoder("box head", epochs, use_unlabelled=False)
    return [TrainRefiner(), decoder_stage] if state.recipe.has_refiner else [decoder_stage]


def build_mining_stages(state: TrainingState, epochs: float) -> list[Stage]:
    """Return the stages that mine boxes and train the box decoder on them for `epochs`."""
    stages = [_MINING, TrainBoxDecoder("box head with mined boxes", epochs)]
    if state.recipe.mining.self_training:
        epochs *= state.recipe.training.self_training_fraction
        stages += [_SELF_TRAINING_MINING, TrainBoxDecoder("box head with its own boxes", epochs)]
    return stages


def _build_finetune_stages(state: TrainingState, schedule: Schedule) -> list[Stage]:
    task = schedule.get_task(state.spec.lessons)
    rounds = [(_MINING, "model", task.train)]
    if state.recipe.mining.self_training:
        phase = task.self_training or task.train.scale_length(state.recipe.training.self_training_fraction)
        rounds.append((_SELF_TRAINING_MINING, "model with its own boxes", phase))
    stages: list[Stage] = []
    for mining_stage, stage_id, phase in rounds:
        stages.append(mining_stage)
        if state.previous and schedule.distil:
            stages.append(DistillLabels(stage_id))
        stages.append(Finetune(stage_id, phase, freeze_statistics=state.previous is not None))
    return stages


def _concatenate_data(new: TrainingData, old: TrainingData | None) -> TrainingData:
    if old is None:
        return new
    training_examples = new.training_examples + old.training_examples
    validation = exclude_examples(new.validation + old.validation, training_examples)
    return replace(new, training=new.training + old.training, validation=validation)


def run_stages(stages: Sequence[Stage], state: TrainingState) -> None:
    """Set up all `stages`, write the first checkpoint, and run them in order."""
    for stage in stages:
        stage.set_up(state)
    state.trainer.start_run()
    for stage in stages:
        stage.run(state)


def run_pipeline(
    output_directory: Path,
    state: TrainingState,
    data: TrainingData,
    inherited: InheritedArtifacts,
    final_stages: Sequence[Stage] = (),
) -> ModelSpec:
    """Run the pipeline and `final_stages`, save the model with the hashes of `data`, and return its spec."""
    run_stages([*build_pipeline(state), *final_stages], state)
    return save_trained_model(output_directory, state, data, inherited)


def save_trained_model(
    output_directory: Path, state: TrainingState, data: TrainingData, inherited: InheritedArtifacts
) -> ModelSpec:
    """Write the model in `state` to `output_directory`, remove the checkpoint, and return the spec."""
    spec = state.calibrated_spec.model_copy(update={"exemplars": state.exemplar_digests})
    training = [example.fingerprint for example in data.training_examples]
    validation = [example.fingerprint for example in data.validation]

    def complete_files(directory: Path) -> None:
        if spec.backbone.vit:
            training_samples = [example.sample for example in data.training_examples]
            validation_samples = [example.sample for example in data.validation]
            write_runtime_files(directory, training_samples, validation_samples, inherited.directory)

    write_model(
        output_directory, state.model, spec, state.memory, training, validation, inherited, complete_files
    )
    precision = distributed.run_on_main_process(lambda: ModelSpec.load(output_directory).default_precision)
    return spec.model_copy(update={"default_precision": precision}).with_directory(output_directory)
