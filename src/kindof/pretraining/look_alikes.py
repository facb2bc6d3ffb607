"""Measures which nouns each class's own boxes get, so that those never count against the class."""

from pathlib import Path

import numpy as np
import torch

from kindof.config import ModelSpec
from kindof.heads.namer import SemanticNamer, load_namer
from kindof.inference.label_tree import build_semantic_postprocessor
from kindof.inference.lexicon import ModelLexicon
from kindof.model.feature_memory import FeatureMemory

MIN_BOX_COUNT = 10  # a class with fewer exemplars is never overruled
MIN_MEAN_PROBABILITY = 0.01


def measure_look_alike_classes(
    spec: ModelSpec, namer_path: Path, memory: FeatureMemory
) -> dict[str, list[str]]:
    """Return `ModelSpec.look_alike_classes`, from the exemplars in `memory` and the namer at `namer_path`.

    Labels are broader than their names: `boat` includes ships, and a `person` can look like a ski jacket.
    """
    namer = load_namer(namer_path)
    lexicon = ModelLexicon.load(spec, namer_path)
    assert isinstance(namer, SemanticNamer) and lexicon
    scorer = build_semantic_postprocessor(spec, lexicon).noun_scorer
    assert scorer
    class_nouns = {}
    for index, name in enumerate(spec.classes):
        embeddings = torch.from_numpy(memory.embeddings[memory.classes == index]).float()
        if len(embeddings) >= MIN_BOX_COUNT:
            semantics = namer.embed_queries(embeddings).detach().numpy()
            is_common = scorer.score_nouns(semantics).probabilities.mean(axis=0) >= MIN_MEAN_PROBABILITY
            rows = np.flatnonzero(is_common & scorer.is_rival)
            class_nouns[name] = [lexicon.vocabulary.names[row] for row in rows]
    return class_nouns
