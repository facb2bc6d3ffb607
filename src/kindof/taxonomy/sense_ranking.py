"""Word sense disambiguation of class names, by visibility, frequency, the other names and the images."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import filterfalse
from typing import NamedTuple

from kindof.portable.box_ops import Floats
from kindof.portable.names import normalize_name
from kindof.taxonomy.grouping import MAIN_GROUPS, find_base_group_path, load_base_groups
from kindof.taxonomy.sense_context import NameContext, compute_image_similarity
from kindof.taxonomy.vocabulary import load_vocabulary
from kindof.taxonomy.wordnet import load_wordnet

# A prior score for how commonly each category is annotated. A sense takes its first matching category.
_CATEGORY_PRIORS = {
    category: visibility
    for visibility, categories in [
        (4.0, "tableware.n.01 plaything.n.01 hand_tool.n.01 electronic_device.n.01 baked_goods.n.01"),
        (3.5, "clothing.n.01 jewelry.n.01 furniture.n.01 home_appliance.n.01 produce.n.01"),
        (3.2, "animal.n.01"),
        (2.5, "meat.n.01 seafood.n.01 plane_figure.n.01 blemish.n.01"),
        (2.0, "structure.n.01 building_material.n.01 fabric.n.01"),
        (1.5, "facility.n.01 way.n.06 tract.n.01 court.n.04 drug.n.01"),
        (3.0, "food.n.01 food.n.02 instrumentality.n.03 commodity.n.01"),
        (2.7, "artifact.n.01"),
        (1.0, "person.n.01"),
        (2.0, "sign.n.02 currency.n.01 card.n.02 card.n.03 external_body_part.n.01 plant.n.02"),
        (1.5, "living_thing.n.01 natural_object.n.01 paper.n.01 visual_signal.n.01 marker.n.02"),
        (1.0, "body_part.n.01 part.n.02 geological_formation.n.01 body_of_water.n.01"),
        (0.0, "material.n.01 body_substance.n.01 metallic_element.n.01 plastic.n.01"),
    ]
    for category in categories.split()
}
_FREQUENCY_WEIGHT = 0.2
_PERSON_FREQUENCY_WEIGHT = 0.7  # most words have a rare person sense, but it is the main sense of `worker`
_RANK_PENALTY = 0.4
_PRIMARY_LEMMA_BONUS = 0.6
_ABBREVIATION_PENALTY = 0.5  # `boat` for `gravy boat`
_PROPER_NOUN_PENALTY = 1.5
_COMMON_SENSE_PRIOR = 2.7  # the minimum category prior of a sense in the shipped vocabulary
_COMMON_SENSE_BONUS = 1.2  # for such a sense,
_COMMON_NOUN_BONUS = 1.2  # and in addition, if the vocabulary gives it to this noun
_NAME_SIMILARITY_WEIGHT = 8.0
_IMAGE_SIMILARITY_WEIGHT = 14.0
_HYPERNYM_HINT_BONUS = 5.0
_DEFINITION_HINT_BONUS = 1.5
_SHARED_CATEGORY_WEIGHT = 3.5
_MENTION_WEIGHT = 0.8
_PSEUDO_COUNT = 12  # smooths the context, so that a single `dog` does not make `kite` a bird
_MIN_BASE_GROUP_SCORE = 4.2  # for the sense of the base group that has the same name
_AMBIGUITY_MARGIN = 1.0  # between the two highest scores

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_PREPOSITIONS = {"of", "with", "w", "without", "in", "on", "for", "at", "from"}
# These describe the noun before or after them: `trafficLight-GreenLeft`, `white knight`.
_ATTRIBUTE_PATTERN = re.compile(
    "red|orange|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y|left|right|front|back|rear|upper|lower"
    "|small|medium|large|big|other|open|closed|empty|full"
)
_NEGATIONS = {"no", "not", "non", "without"}
_MAX_GENERIC_DEPTH = 3  # of senses such as `object`, which say nothing about a class
_MAX_PHRASE_WORDS = 6
_MAX_COMPOUND_LENGTH = 30


class SenseRanking(NamedTuple):
    """The visible senses of a name, by descending score."""

    senses: list[str]
    is_ambiguous: bool  # the top two scores are close, or the name's most frequent sense is not visible
    is_full_match: bool  # False if only the head noun matched, as `bicycle` in `rusty bicycle`, or a hypernym
    margin: float  # between the top two scores


class _NameParse(NamedTuple):
    noun: str
    hints: list[str]  # the name's other words
    is_full_match: bool


def select_senses(names: Iterable[str]) -> dict[str, str | None]:
    """Map each of `names` to its highest-ranked visible sense, or to None if it has none."""
    return {name: next(iter(ranking.senses), None) for name, ranking in rank_senses(names).items()}


def rank_senses(
    names: Iterable[str], image_embeddings: Mapping[str, Floats] | None = None
) -> dict[str, SenseRanking]:
    """Rank the visible senses of each of `names`, using the other names as context.

    Args:
        names: Class names.
        image_embeddings: For any of `names`, SigLIP 2 embeddings [n, E] of its objects.
    """
    priors = {name: _score_name(name) for name in names}
    votes = {name: _compute_category_probabilities(scores) for name, (scores, _) in priors.items()}
    totals: dict[str, float] = defaultdict(float)
    for probabilities in votes.values():
        for category, probability in probabilities.items():
            totals[category] += probability

    rankings = {}
    name_count = len(priors) + _PSEUDO_COUNT
    context = NameContext(parse.noun for _, parse in priors.values())
    for name, (prior_scores, parse) in priors.items():
        scores = dict(prior_scores)
        if len(scores) > 1:
            categories = set(votes[name]).union(*map(_find_mentioned_senses, scores))
            counts = {key: max(totals[key] - votes[name].get(key, 0), 0) for key in categories}
            embeddings = (image_embeddings or {}).get(name)
            for sense in scores:
                scores[sense] += _score_context(sense, counts, name_count)
                scores[sense] += _NAME_SIMILARITY_WEIGHT * context.compute_similarity(sense, parse.noun)
                if embeddings is not None:
                    similarity = compute_image_similarity(sense, parse.noun, embeddings)
                    scores[sense] += _IMAGE_SIMILARITY_WEIGHT * similarity
        ranked = sorted(scores, key=lambda sense: -scores[sense])
        margin = scores[ranked[0]] - scores[ranked[1]] if len(ranked) > 1 else math.inf
        is_rare = bool(ranked) and any(sense not in scores for sense in load_wordnet().find_senses(name)[:1])
        is_full_match = bool(ranked) and parse.is_full_match and not _is_hypernym(ranked[0], parse.noun)
        rankings[name] = SenseRanking(ranked, margin < _AMBIGUITY_MARGIN or is_rare, is_full_match, margin)
    return rankings


def find_produce_sense(sense: str, candidates: Iterable[str]) -> str | None:
    """If `sense` is a plant organ, return the one of `candidates` that is a fruit or vegetable, if any."""
    get_ancestors = load_wordnet().get_ancestors
    if "plant_organ.n.01" not in get_ancestors(sense) or "produce.n.01" in get_ancestors(sense):
        return None
    return next((candidate for candidate in candidates if "produce.n.01" in get_ancestors(candidate)), None)


def _parse_name(name: str) -> list[_NameParse]:
    """Return the parses of `name`, best first. `bat_(animal)` has the noun `bat` and the hint `animal`."""
    unaccented = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", name)))
    phrase, _, qualifier = unaccented.strip(" (").partition("(")
    hints = _split_words(qualifier)
    words = _split_words(phrase)
    nouns = [phrase.strip(" _"), " ".join(words), normalize_name(phrase)]
    parses = [_NameParse(noun, hints, is_full_match=True) for noun in nouns]
    if words and words[0] not in _NEGATIONS:
        if len(words) == 1 and not load_wordnet().find_word_forms(words[0]):
            words = _split_compound(words[0])
        end = next((index for index in range(1, len(words)) if words[index] in _PREPOSITIONS), len(words))
        end = _find_head_end(words[:end])
        for start in range(max(end - _MAX_PHRASE_WORDS, 0), end):
            modifiers = words[:start] + words[end:]
            for first_word in dict.fromkeys([words[start], _stem_word(words[start])][: end - start]):
                noun = " ".join([first_word, *words[start + 1 : end]])
                parses.append(_NameParse(noun, hints + modifiers, not modifiers))
    return [parse for parse in parses if len(parse.noun) > 1]


def _find_head_end(words: list[str]) -> int:
    """Return the index after the head noun, which attributes and codes may follow: 1 for `truck xl red`."""
    for end in range(len(words), max(len(words) - _MAX_PHRASE_WORDS, 0), -1):
        word = words[end - 1]
        is_noun = _find_common_senses(word) or (len(word) > 2 and load_wordnet().find_word_forms(word))
        if is_noun and not _ATTRIBUTE_PATTERN.fullmatch(word):
            return end
    return len(words)


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+(?:'s)?", _CAMEL_CASE_BOUNDARY.sub(" ", text).casefold())


def _stem_word(word: str) -> str:
    return re.sub(r"(?:(.)\1)?(?:ed|ing)$", r"\1", word)


def _split_compound(word: str) -> list[str]:
    """Split a word such as `diningtable` into a WordNet compound, or else into any two WordNet words."""
    if len(word) > _MAX_COMPOUND_LENGTH:
        return [word]
    find_forms = load_wordnet().find_word_forms
    pairs = [[word[:index], word[index:]] for index in range(2, len(word) - 2)]
    splits = [pair for pair in pairs if find_forms(" ".join(pair))]
    for first, last in pairs:
        is_long_enough = min(len(first), len(last)) > 3
        if is_long_enough and find_forms(last) and (find_forms(first) or find_forms(_stem_word(first))):
            splits.append([first, last])
    return splits[0] if splits else [word]


def _score_name(name: str) -> tuple[dict[str, float], _NameParse]:
    """Return the context-free sense scores of `name`, and the parse that has them."""
    for parse in _parse_name(name):
        if scores := _score_parse(parse):
            return scores, parse
        is_compound = " " in parse.noun and load_wordnet().find_word_forms(parse.noun)
        if is_compound and not _ATTRIBUTE_PATTERN.fullmatch(parse.noun.partition(" ")[0]):
            break  # a known compound such as `dead end` is not a hyponym of its head noun
    return {}, _NameParse("", [], is_full_match=False)


def _score_parse(parse: _NameParse) -> dict[str, float]:
    wordnet = load_wordnet()
    scores: dict[str, float] = {}
    for word in wordnet.find_word_forms(parse.noun):
        counts = wordnet.get_sense_counts(word)
        visible = [sense for sense in counts if _get_category_prior(sense) is not None]
        text = word.replace("_", " ")
        for rank, sense in enumerate(visible):
            lemmas = wordnet.get_lemmas(sense)
            is_person = "person.n.01" in wordnet.get_ancestors(sense)
            weight = _PERSON_FREQUENCY_WEIGHT if is_person else _FREQUENCY_WEIGHT
            score = _get_category_prior(find_produce_sense(sense, visible) or sense) or 0
            score += weight * math.log1p(counts[sense]) - _RANK_PENALTY * math.log1p(rank)
            bonus = _PRIMARY_LEMMA_BONUS if lemmas[0].casefold() == text else 0
            score += bonus if text in lemmas else bonus - _PROPER_NOUN_PENALTY
            if lemmas[0] != text and text in lemmas[0].split():
                score -= _ABBREVIATION_PENALTY
            scores.setdefault(sense, score + _COMMON_SENSE_BONUS * (sense in _load_common_senses()))
    for sense in _find_common_senses(parse.noun):
        default_score = (_get_category_prior(sense) or 0) + _COMMON_SENSE_BONUS
        scores[sense] = scores.get(sense, default_score) + _COMMON_NOUN_BONUS
    base = load_base_groups()
    if parse.noun in base:
        for sense in base.senses[base.get_spelling(parse.noun)][:1]:
            scores[sense] = max(scores.get(sense, 0), _MIN_BASE_GROUP_SCORE)
    return {sense: score + _score_hints(sense, parse.hints) for sense, score in scores.items()}


@cache
def _load_common_senses() -> frozenset[str]:
    return frozenset(load_vocabulary().senses)


def _find_common_senses(noun: str) -> list[str]:
    """Return the visible senses that the shipped vocabulary gives to `noun`."""
    senses = load_vocabulary().list_senses(noun)
    return [sense for sense in senses if _get_category_prior(sense) is not None]


def _is_hypernym(sense: str, noun: str) -> bool:
    """Return whether the vocabulary supplied `sense`, since WordNet lacks that of `noun`."""
    return noun not in load_base_groups() and sense not in load_wordnet().find_senses(noun)


def _get_category_prior(sense: str) -> float | None:
    if load_wordnet().is_instance(sense):
        return None
    ancestors = load_wordnet().get_ancestors(sense)
    prior = next((score for category, score in _CATEGORY_PRIORS.items() if category in ancestors), None)
    is_common = sense in _load_common_senses() and len(ancestors) > _MAX_GENERIC_DEPTH
    return max(prior or 0, _COMMON_SENSE_PRIOR) if is_common else prior


def _score_hints(sense: str, hints: list[str]) -> float:
    """Return the bonus for `hints` that name a hypernym of `sense`, or occur in its definition."""
    wordnet = load_wordnet()
    hints = [hint for hint in hints if len(hint) > 2]
    hint_senses = {match for hint in [*hints, " ".join(hints)] for match in wordnet.find_senses(hint)}
    words = {form for hint in hints for form in (hint, *wordnet.find_word_forms(hint))}
    if hint_senses & wordnet.get_ancestors(sense):
        return _HYPERNYM_HINT_BONUS
    return _DEFINITION_HINT_BONUS if words and words & _collect_definition_words(sense) else 0


@lru_cache(maxsize=2**14)
def _collect_definition_words(sense: str) -> frozenset[str]:
    wordnet = load_wordnet()
    senses = [sense, *wordnet.get_parents(sense)]
    texts = [text for item in senses for text in (wordnet.get_definition(item), *wordnet.get_lemmas(item))]
    words = _split_words(" ".join(texts))
    return frozenset(words).union(word.removesuffix("s") for word in words)


def _compute_category_probabilities(scores: dict[str, float]) -> dict[str, float]:
    """Sum a softmax of the sense `scores` over each category."""
    probabilities: dict[str, float] = defaultdict(float)
    total = sum(math.exp(2 * score) for score in scores.values())
    for sense, score in scores.items():
        for category in _list_categories(sense):
            probabilities[category] += math.exp(2 * score) / total
    return probabilities


def _score_context(sense: str, counts: dict[str, float], name_count: int) -> float:
    """Score `sense` by the other names' `counts` in its categories and in those its definition mentions."""
    shared = [math.sqrt(counts[key] / name_count) * _get_specificity(key) for key in _list_categories(sense)]
    saturation = max(name_count / 100, 1)  # a long list has one name of any category by chance
    mentioned = _find_mentioned_senses(sense)
    mentions = [min(counts[key] / saturation, 1) * _get_specificity(key) ** 2 for key in mentioned]
    return _SHARED_CATEGORY_WEIGHT * max(shared) + _MENTION_WEIGHT * max(mentions, default=0)


def _list_categories(sense: str) -> list[str]:
    return [*load_wordnet().get_ancestors(sense), *find_base_group_path(sense)]


def _get_specificity(category: str) -> float:
    """Return a weight from 0, for categories such as `matter`, to 1, for those such as `bird`."""
    if category in load_base_groups().senses:
        return 0.9 if category in MAIN_GROUPS or len(load_base_groups().path(category)) > 1 else 0.5
    return min(max(len(load_wordnet().get_ancestors(category)) - 4, 0) / 5, 1)


@lru_cache(maxsize=2**14)
def _find_mentioned_senses(sense: str) -> frozenset[str]:
    """Return the non-ancestor senses that the definition of `sense` mentions: `computer` for `mouse`."""
    wordnet = load_wordnet()
    words = (word for word in _split_words(wordnet.get_definition(sense)) if len(word) > 2)
    mentioned = frozenset(match for word in words for match in wordnet.find_senses(word)[:1])
    return mentioned - wordnet.get_ancestors(sense)
