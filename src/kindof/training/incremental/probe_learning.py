"""`learn` for a model with a feature memory: the head stays frozen, and probes add the new labels."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from kindof.config.model_spec import NAMER_FILE
from kindof.errors import KindofError, format_truncated_list
from kindof.heads.namer import SEMANTIC_LOGIT_SCALE, SemanticNamer, load_namer
from kindof.semantics import find_text_embedding
from kindof.system.progress import log
from kindof.taxonomy import normalize_name
from kindof.training.incremental.feature_exemplars import limit_exemplars, merge_memories
from kindof.training.incremental.probe_fitting import ProbeFitter, ProbeTask
from kindof.training.incremental.proposal_tuning import list_labels_to_tune, tune_proposals
from kindof.training.incremental.query_rows import QueryRows, gather_query_rows
from kindof.training.incremental.regrouping import refit_moved_nodes
from kindof.training.inputs import Example, View
from kindof.training.inputs.splits import select_balanced_examples
from kindof.training.state import DISMISS_LABEL, Stage, TrainingState

_ROWS_PER_TEXT_BATCH = 4096


class LearnProbes(Stage):
    """Fit a probe for each label of the data, and fill `state.memory`."""

    id = "probes"

    def set_up(self, state: TrainingState) -> None:
        state.select_inputs(state.feature_cache, state.data)

    def run(self, state: TrainingState) -> None:
        assert state.previous and state.previous.memory
        config = state.recipe.transformer.probes
        examples = select_balanced_examples(
            state.data.training_examples, state.recipe.training.max_query_bank_views
        )
        flips = (False, True) if len(examples) < config.flip_dataset_size else (False,)
        views = [View.from_example(example, flipped) for flipped in flips for example in examples]
        new_rows = gather_query_rows(state, examples, views)
        # The checkpoint stores the decision, since a resumed run may already have the tuned weights.
        decision = state.trainer.get_or_compute(
            "missed labels", lambda: {"labels": list_labels_to_tune(state, views, new_rows)}
        )
        if decision["labels"]:
            tune_proposals(state, views, decision["labels"])
            new_rows = gather_query_rows(state, examples, views)

        class_count = len(state.spec.classes)
        rows = QueryRows.concatenate([QueryRows.from_memory(state.previous.memory, class_count), new_rows])
        model = state.model.cpu().eval()
        previous_head = state.previous.model.head.cpu()
        refit_moved_nodes(
            model.head, previous_head, state.previous.node_sources, rows.embeddings, 2 * config.steps
        )
        ProbeFitter(model, rows, _build_tasks(state, rows, examples), config).fit()
        model.to(state.trainer.device)
        memory = new_rows.to_memory(class_count)
        log_quality = torch.from_numpy(
            memory.scores[:, model.network.layout.score_names.index("log_quality")]
        )
        state.memory = merge_memories(state, limit_exemplars(memory, log_quality, state.recipe.incremental))


def _build_tasks(state: TrainingState, rows: QueryRows, examples: Sequence[Example]) -> list[ProbeTask]:
    """Return a task for each label of the data that has a query. Raises `KindofError` if none has."""
    assert state.previous
    previous_counts = Counter[str]()
    for summary in state.previous.spec.data:
        previous_counts.update({normalize_name(name): count for name, count in summary.boxes.items()})
    keys = set(map(normalize_name, state.data.classes))
    names = [name for name in state.spec.probe_labels if normalize_name(name) in keys]
    matched_labels = {state.labels[label] for label in rows.labels[rows.is_best & ~rows.is_stored].tolist()}
    if missed := [name for name in names if name not in matched_labels]:
        message = (
            f"no proposed box matches the objects labelled {format_truncated_list(missed)}, so they "
            "cannot be learned; label more or larger ones, or use `kindof train`"
        )
        if missed == names:
            raise KindofError(message)
        log.warning("%s", message)
    is_labelled = torch.stack([state.targets[example].labelled for example in examples])
    text_scores = _score_texts(state, rows, names)
    tasks = []
    for name in filter(matched_labels.__contains__, names):
        label = state.labels.index(name)
        is_annotated = is_labelled[rows.image_indices, label] | rows.is_stored | (rows.labels >= 0)
        box_count = previous_counts[normalize_name(name)]
        probe_index = state.spec.probe_labels.index(name)
        tasks.append(ProbeTask(probe_index, label, is_annotated, box_count, text_scores.get(name)))
    return tasks


@torch.no_grad()
def _score_texts(state: TrainingState, rows: QueryRows, names: Sequence[str]) -> dict[str, Tensor]:
    """Return each row's log odds of each name against the namer's nouns, for the `names` that are shipped."""
    weights_path = state.spec.backbone.weights_path
    if weights_path is None:  # only a transformer model has a semantic namer
        return {}
    path = weights_path.with_name(NAMER_FILE)
    namer = load_namer(path) if path.is_file() else None
    texts = {name: find_text_embedding(name) for name in names if name != DISMISS_LABEL}
    embeddings = {name: torch.tensor(text).float() for name, text in texts.items() if text is not None}
    if not (embeddings and isinstance(namer, SemanticNamer)):
        return {}
    matrix = torch.stack(list(embeddings.values()))
    if matrix.shape[1] != namer.vocabulary.shape[1]:  # it was distilled from another teacher
        return {}
    parts = []
    for part in rows.embeddings.split(_ROWS_PER_TEXT_BATCH):
        scaled = SEMANTIC_LOGIT_SCALE * namer.embed_queries(part)
        parts.append(scaled @ matrix.T - (scaled @ namer.vocabulary.T).logsumexp(dim=1, keepdim=True))
    return dict(zip(embeddings, torch.cat(parts).T, strict=True))
