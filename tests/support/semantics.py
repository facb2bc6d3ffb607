"""A vocabulary with orthogonal embeddings, and a detector whose queries are mixtures of its nouns."""

from types import SimpleNamespace

import numpy as np

from kindof import Detector
from kindof.inference import ImageOutputs
from kindof.inference.label_tree import build_semantic_postprocessor
from kindof.inference.lexicon import ModelLexicon
from kindof.model.files import find_model
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import JointRanking
from kindof.portable.semantics import SemanticConfig
from kindof.semantics import STUFF, THING, ShippedVocabulary
from kindof.taxonomy import with_senses
from support.postprocessing import LEFT, SPEC, make_outputs, make_query

SENSES = {
    **{
        name: f"{name}.n.01"
        for name in ["dog", "poodle", "car", "zebra", "penguin", "apple", "animal", "sky"]
    },
    "automobile": "car.n.01",
    "king penguin": "king_penguin.n.01",
    "helmet": "helmet.n.02",
}
NAMES = list(SENSES)
VOCABULARY = ShippedVocabulary(
    names=NAMES,
    kinds=np.array([STUFF if name == "sky" else THING for name in NAMES]),
    senses=list(SENSES.values()),
    is_group=np.array([name == "animal" for name in NAMES]),
    embeddings=np.eye(len(NAMES), len(NAMES) + 1, dtype=np.float32),
    teacher_count=len(NAMES),
)
CENTER = np.eye(len(NAMES) + 1, dtype=np.float32)[-1]
CONFIG = SemanticConfig(
    logit_scale=100,
    look_alike_odds=10,
    distant_noun_weight=0.01,
    guess_threshold=0.5,
    prompt_weight=1,
    prompt_threshold=0.5,
    prompt_exponent=0.5,
    example_similarity=0.9,
    example_scale=40,
)
SEMANTIC_SPEC = SPEC.model_copy(
    update={
        "senses": with_senses(SPEC.taxonomy, SPEC.classes).senses,
        "look_alike_classes": {"dog": ["penguin"], "car": []},
        "postprocess": PostprocessConfig(ranking=JointRanking(), semantics=CONFIG, small_box_factor=1),
    }
)


def make_semantics(**probabilities):
    """Return a unit embedding whose softmax over the nouns is `probabilities`, with `_` for a space."""
    cosines = np.zeros(len(NAMES))
    for name, probability in probabilities.items():
        cosines[NAMES.index(name.replace("_", " "))] = 0.3 + np.log(probability) / CONFIG.logit_scale
    return [*cosines, np.sqrt(1 - cosines @ cosines)]


def make_unknown(box=LEFT, score=0.64, **probabilities):
    return make_query(box, known=0, unknown=score, semantics=make_semantics(**probabilities))


def make_dog(box=LEFT, score=0.64, **probabilities):
    return make_query(box, known=score, unknown=0, semantics=make_semantics(**probabilities), dog=0.9)


class FixedDetector(Detector):
    """Outputs `queries` for every image of 200 x 100 pixels, and `example_queries` for every example."""

    model_directory = find_model("coco")  # only for the digest of its weights
    size = 448
    namer_path = None
    threads = 1
    _engine = SimpleNamespace(concurrency=1)

    def __init__(self, *queries, spec=SEMANTIC_SPEC, taxonomy=None, example_queries=()):
        self.spec = spec
        self.taxonomy = taxonomy or spec.taxonomy
        self.lexicon = ModelLexicon(spec, VOCABULARY, CENTER)
        self.postprocessor = build_semantic_postprocessor(spec, self.lexicon, taxonomy)
        self.example_sizes = []
        self._last_text_prompts = []
        self._queries = queries
        self._example_queries = example_queries

    def run_model(self, source):
        return ImageOutputs(source, 200, 100, make_outputs(*self._queries))

    def _run_engine(self, image):
        self.example_sizes.append(image.size)
        return make_outputs(*self._example_queries)
