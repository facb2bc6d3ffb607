"""From a trained `Student` to a model directory."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from kindof.config import ModelSpec
from kindof.config.model_spec import BACKBONE_FILE, NAMER_FILE
from kindof.heads import Head
from kindof.heads.namer import SemanticNamer
from kindof.model.files import InheritedArtifacts
from kindof.model.module import prepare_tensors
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.pretraining.look_alikes import measure_look_alike_classes
from kindof.pretraining.source import BackboneSource
from kindof.pretraining.trainer import Pretrainer
from kindof.system import distributed
from kindof.system.filesystem import compute_file_digest
from kindof.teachers import Vocabulary
from kindof.training.incremental.feature_exemplars import SelectFeatureExemplars
from kindof.training.inputs import TrainingData, View
from kindof.training.inputs.splits import select_balanced_examples
from kindof.training.pipeline import save_trained_model
from kindof.training.stages.calibrate import CalibrateJointScores
from kindof.training.stages.head import BiasFewShotClasses, GatherQueries
from kindof.training.state import TrainingState


def build_state(
    trainer: Pretrainer, spec: ModelSpec, backbone: TunedVit, data: TrainingData
) -> TrainingState:
    """Return a state in which the training stages run the student's model on `backbone` and `data`."""
    state = TrainingState(trainer.student.model, spec, data, trainer)
    state.select_inputs(BackboneSource(backbone, spec.preprocessing.size, trainer.device), data)
    state.views = [View.from_example(example) for example in data.training_examples]
    return state


def write_pretrained_model(
    output_directory: Path,
    trainer: Pretrainer,
    data: TrainingData,
    vocabulary: Vocabulary | None,
    inherited: InheritedArtifacts,
) -> ModelSpec:
    """Calibrate the student with its backbone as it is stored, write the model, and return its spec."""
    spec = trainer.spec
    student = trainer.student
    examples = select_balanced_examples(data.training_examples, trainer.profile.memory_images)
    backbone_bytes = distributed.run_on_main_process(student.backbone.serialize_weights)
    with TemporaryDirectory() as directory, torch.compiler.set_stance("force_eager"):
        path = Path(directory, BACKBONE_FILE)
        path.write_bytes(backbone_bytes)
        changes = {"revision": compute_file_digest(path), "weights_path": path}
        spec = spec.model_copy(update={"backbone": spec.backbone.model_copy(update=changes)})
        backbone = TunedVit.load(spec.backbone).to(trainer.device)
        state = build_state(trainer, spec, backbone, replace(data, training=[examples]))
        for stage in (
            BiasFewShotClasses(),
            CalibrateJointScores(),
            GatherQueries(),
            SelectFeatureExemplars(),
        ):
            stage.run(state)
        assert state.memory is not None
        embeddings = torch.from_numpy(state.memory.embeddings).float()
        restandardize_head(student.model.head, embeddings.to(trainer.device))
        namer = None
        if student.namer is not None and vocabulary:
            namer = _serialize_namer(student.namer, vocabulary, embeddings, trainer.config.centroid_count)
            Path(directory, NAMER_FILE).write_bytes(namer)
            classes = measure_look_alike_classes(spec, Path(directory, NAMER_FILE), state.memory)
            state.calibrated_spec = state.calibrated_spec.model_copy(update={"look_alike_classes": classes})
        return save_trained_model(output_directory, state, data, inherited._replace(namer=namer))


@torch.no_grad()
def restandardize_head(head: Head, embeddings: Tensor) -> None:
    """Fit the input standardization of `head` to `embeddings` [n, D], without changing its output."""
    old_mean = head.mean.clone()
    old_deviation = head.deviation.clone()
    head.fit_standardization(embeddings)
    weight = head.trunk.get_parameter("0.weight")
    head.trunk.get_parameter("0.bias").add_(weight @ ((head.mean - old_mean) / old_deviation))
    weight.mul_(head.deviation / old_deviation)


def _serialize_namer(namer: SemanticNamer, vocabulary: Vocabulary, embeddings: Tensor, count: int) -> bytes:
    """Return the namer file, with at most `count` in-domain centroids of the queries' `embeddings` [n, D]."""
    from sklearn.cluster import KMeans

    tokens = F.normalize(embeddings[:, -namer.image_width :]).unique(dim=0)
    clusters = KMeans(min(count, len(tokens)), n_init=1, random_state=0).fit(tokens.numpy())
    state = namer.state_dict() | {"landmarks": F.normalize(torch.from_numpy(clusters.cluster_centers_))}
    return save(prepare_tensors(state, half_precision=True), vocabulary.metadata)
