"""Prompts, guesses and look-alikes, on queries whose noun probabilities are known."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image
from support.postprocessing import LEFT, RIGHT, make_outputs, make_query
from support.samples import write_coco
from support.semantics import NAMES, SEMANTIC_SPEC, VOCABULARY, FixedDetector, make_dog, make_unknown
from support.videos import write_video

import kindof
from kindof import Detector, KindofError, Taxonomy
from kindof.cli.prompts import parse_example_options
from kindof.inference import lexicon, noun_assignment
from kindof.portable.prompt_inputs import parse_prompts
from kindof.portable.stored_lexicon import StoredLexicon
from kindof.semantics import load_vocabulary

IMAGE = Image.new("RGB", (200, 100))
FULL = (0, 0, 1, 1)


class TiledDetector(FixedDetector):
    """Outputs the queries of `views` for the full image and then for each of its two tiles."""

    tiles = 2
    run_model = Detector.run_model

    def __init__(self, *views):
        super().__init__()
        self._views = iter(views)

    def _run_engine(self, image):
        return make_outputs(*next(self._views))


def list_results(detector, **options):
    return [(d.label, d.known, d.prompted) for d in detector.predict(IMAGE, **options)]


def test_prompt_names_an_unknown_and_leaves_other_objects_unchanged():
    detector = FixedDetector(make_unknown(zebra=0.81, helmet=0.19), make_dog(RIGHT, dog=1))
    zebra, dog = detector.predict(IMAGE, text=["Zebras", "penguin"])
    assert (zebra.label, zebra.known, zebra.prompted, zebra.guess) == ("Zebras", True, True, None)
    assert zebra.score == pytest.approx(np.sqrt(0.64 * 0.81), abs=1e-4)
    assert zebra.path == ("living thing", "animal", "Zebras")
    assert dict(zebra.profile)["Zebras"] == pytest.approx(0.81, abs=1e-3)
    assert dog == detector.predict(IMAGE).known[0]


def test_prompt_for_an_absent_object_changes_nothing():
    detector = FixedDetector(
        make_unknown(helmet=0.6, zebra=0.3, sky=0.1), make_dog(RIGHT, dog=0.6, zebra=0.4)
    )
    assert detector.predict(IMAGE, text="zebra, penguin") == detector.predict(IMAGE)


def test_prompt_collects_its_hyponyms_unless_a_narrower_prompt_does():
    detector = FixedDetector(make_unknown(penguin=0.1, king_penguin=0.55, helmet=0.35))
    assert detector.predict(IMAGE, text="penguin")[0].score == pytest.approx(np.sqrt(0.64 * 0.65), abs=1e-4)
    for text in ("animal,king penguin,penguin", "king penguin,penguin,animal"):
        assert list_results(detector, text=text) == [("king penguin", True, True)]
    assert detector.predict(IMAGE, text="animal")[0].path == ("living thing", "animal")


def test_only_a_prompt_that_specializes_a_class_takes_its_objects():
    detector = FixedDetector(make_dog(poodle=0.8, dog=0.2), make_dog(RIGHT, poodle=0.2, dog=0.8))
    poodle, dog = detector.predict(IMAGE, text="poodle,animal")
    assert (poodle.path, dog.path[-1]) == (("living thing", "animal", "dog", "poodle"), "dog")
    assert detector.predict(IMAGE, text="poodle").filter(classes="dog").labels.tolist() == ["poodle", "dog"]


def test_specialization_never_raises_the_score_of_its_class():
    detector = FixedDetector(make_dog(score=0.3, poodle=1))
    assert detector.predict(IMAGE, text="poodle") == []
    assert [(d.label, d.score) for d in detector.predict(IMAGE, text="poodle", threshold=0.1)] == [
        ("poodle", 0.3)
    ]


def test_example_name_is_not_interpreted_as_a_synonym():
    detector = FixedDetector(example_queries=[make_unknown(FULL, helmet=1)])
    examples = dict.fromkeys(["automobile", "Dog", "K", "k", "our\x01 mug"], IMAGE)
    assert detector.with_prompts(examples=examples).classes == [
        "Dog",
        "car",
        "automobile",
        "K",
        "k",
        "our mug",
    ]


def test_prompt_that_means_a_class_renames_it_and_keeps_its_id():
    detector = FixedDetector(make_dog(dog=1)).with_prompts("Dogs,automobile,zebra")
    assert detector.class_ids == {"Dogs": 18, "automobile": 3, "zebra": 19}
    assert detector.yolo_ids == {"Dogs": 0, "automobile": 1, "zebra": 2}
    assert [(d.label, d.score, d.prompted) for d in detector.predict(IMAGE)] == [("Dogs", 0.64, True)]


def test_text_outside_the_vocabulary_uses_its_own_embedding(monkeypatch):
    detector = FixedDetector(make_unknown(helmet=0.6, zebra=0.4), make_unknown(RIGHT, zebra=1))
    with pytest.raises(KindofError, match="own vocabulary, which lacks red helmet"):
        detector.with_prompts("red helmet")
    embedding = VOCABULARY.embeddings[NAMES.index("helmet")] * 1.05
    monkeypatch.setattr(lexicon, "load_vocabulary", lambda: VOCABULARY)
    monkeypatch.setattr(lexicon, "embed_texts", lambda texts: [embedding] * len(texts))
    assert list_results(detector, text="red helmet") == [("red helmet", True, True), ("animal", False, False)]


def test_example_uses_the_query_on_its_box_in_a_crop_with_context():
    example_queries = make_unknown(FULL, 0.9, zebra=1), make_unknown((0.33, 0.33, 0.67, 0.67), 0.1, helmet=1)
    queries = make_unknown(helmet=1), make_unknown(RIGHT, zebra=1)
    detector = FixedDetector(*queries, example_queries=example_queries)
    for example, side in [((IMAGE, (40, 40, 60, 60)), "left"), (IMAGE, "right")]:
        (match,) = detector.predict(IMAGE, examples={"ours": [example]}).known
        assert (match.label, match.prompted, "left" if match.box[0] < 100 else "right") == (
            "ours",
            True,
            side,
        )
    assert detector.example_sizes == [(60, 60), (200, 100)]


def test_example_of_a_known_class_takes_only_similar_objects_of_it():
    queries = make_dog(poodle=1), make_dog(RIGHT, dog=1)
    detector = FixedDetector(*queries, example_queries=[make_dog(FULL, poodle=1)])
    assert [d.path[-2:] for d in detector.predict(IMAGE, examples={"Rex": IMAGE})] == [
        ("dog", "Rex"),
        ("animal", "dog"),
    ]


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"zebra": 0.99, "dog": 0.01}, ("animal", False, "zebra")),
        ({"zebra": 0.7, "poodle": 0.3}, ("dog", True, None)),
        ({"helmet": 0.99, "dog": 0.01}, ("dog", True, None)),  # what it wears or holds
        ({"apple": 0.9999, "dog": 0.0001}, ("fresh food", False, "apple")),
        ({"penguin": 0.9999, "dog": 0.0001}, ("dog", True, None)),  # common on its training boxes
        ({"sky": 0.9999, "dog": 0.0001}, ("dog", True, None)),
    ],
)
def test_contradicted_class_backs_off_to_an_unknown(probabilities, expected):
    (detection,) = FixedDetector(make_dog(**probabilities)).predict(IMAGE)
    assert (detection.label, detection.known, detection.guess) == expected
    trusted = SEMANTIC_SPEC.model_copy(update={"look_alike_classes": {}})
    assert FixedDetector(make_dog(**probabilities), spec=trusted).predict(IMAGE).labels.tolist() == ["dog"]


def test_unknown_score_is_discounted_by_the_probability_of_stuff_unless_a_prompt_names_it():
    detector = FixedDetector(make_unknown(score=0.64, sky=0.75, apple=0.25))
    assert detector.predict(IMAGE, threshold=0).scores.tolist() == pytest.approx([0.16], abs=1e-3)
    assert detector.predict(IMAGE, text="sky").scores.tolist() == pytest.approx([0.48**0.5], abs=1e-3)


def test_stuff_that_the_taxonomy_names_is_not_discounted():
    taxonomy = Taxonomy({"pets": ["dog"], "vehicles": ["car"], "scenery": ["sky"]})
    (detection,) = FixedDetector(make_unknown(score=0.64, sky=1), taxonomy=taxonomy).predict(IMAGE)
    assert (detection.label, detection.score) == ("scenery", pytest.approx(0.64, abs=1e-3))


def test_guess_needs_a_likely_thing():
    queries = [
        make_unknown((index / 4, 0, (index + 1) / 4, 1), **probabilities)
        for index, probabilities in enumerate(
            [
                {"helmet": 0.3, "animal": 0.5, "apple": 0.2},
                {"helmet": 0.4, "zebra": 0.3, "apple": 0.3},
                {"sky": 0.7, "apple": 0.3},
            ]
        )
    ]
    records = FixedDetector(*queries).predict(IMAGE, threshold=0.1).to_dict()["detections"]
    assert [record.get("guess", "absent") for record in records] == ["helmet", "absent", "absent"]


def test_groups_and_members_name_unknowns_without_senses():
    taxonomy = Taxonomy({"ours": ["dog", "car"], "tank 2": ["penguin"], "apples": []})
    queries = make_unknown(penguin=0.4, king_penguin=0.4, helmet=0.2), make_unknown(RIGHT, apple=1)
    detections = FixedDetector(*queries, taxonomy=taxonomy).predict(IMAGE)
    assert [(d.label, d.guess) for d in detections] == [("tank 2", "penguin"), ("apples", "apple")]


def test_cached_noun_assignment_is_reused_only_for_the_same_taxonomy(monkeypatch):
    query = make_unknown(zebra=1)
    expected = FixedDetector(query).predict(IMAGE)
    with monkeypatch.context() as patch:
        patch.setattr(noun_assignment, "assign_nouns", None)
        assert FixedDetector(query).predict(IMAGE) == expected
    spec = SEMANTIC_SPEC.model_copy(
        update={"groups": {"ours": ["dog", "car"], "wild": ["zebra"]}, "senses": {}}
    )
    assert (expected[0].label, FixedDetector(query, spec=spec).predict(IMAGE)[0].label) == ("animal", "wild")


def make_random_queries(rng):
    queries = []
    for _ in range(20):
        box = np.sort(rng.random((2, 2)), axis=0).ravel()
        probabilities = dict(zip(NAMES, rng.dirichlet([0.2] * len(NAMES)) + 1e-9, strict=True))
        semantics = make_unknown(**probabilities).semantics
        known, unknown, _ = rng.dirichlet([0.5] * 3)
        queries.append(make_query(box, known, unknown, semantics, dog=rng.random(), car=rng.random()))
    return queries


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([None, "poodle,zebra,helmet,dog"]))
def test_threshold_only_cuts_the_list_with_look_alikes_prompts_and_tiles(seed, text):
    rng = np.random.default_rng(seed)
    detector = TiledDetector(*(make_random_queries(rng) for _ in range(3))).with_prompts(text)
    tiled = detector.run_model(IMAGE.resize((175, 100)))
    for outputs in (tiled, tiled._replace(tiles=())):
        ranked = detector.postprocess(outputs, 1e-9)
        assert ranked.scores.max() <= 1
        for threshold in (0.1, 0.4):
            assert detector.postprocess(outputs, threshold) == ranked.filter(min_score=threshold)


def test_prompt_names_an_object_that_only_a_tile_detects():
    helmet = make_unknown((0.1, 0.1, 0.2, 0.2), helmet=1)
    zebra = make_unknown((0.5, 0.4, 0.7, 0.6), zebra=1)
    detector = TiledDetector([helmet], [make_unknown(score=0, sky=1)], [zebra])
    detections = detector.predict(IMAGE.resize((175, 100)), text="zebra")
    assert [(d.label, d.prompted, d.guess) for d in detections] == [
        ("zebra", True, None),
        ("accessory", False, "helmet"),
    ]
    assert detections[0].box == (125, 40, 145, 60)


def test_tracks_keep_prompts_and_guesses(tmp_path):
    video = write_video(tmp_path / "a.mp4", [IMAGE] * 3)
    detector = FixedDetector(make_unknown(zebra=1), make_unknown(RIGHT, apple=1))
    *_, frame = kindof.track(video, model=detector, text="zebra", appear_after=0)
    records = frame.to_dict()["detections"]
    assert [(item["label"], item.get("prompted"), item.get("guess")) for item in records] == [
        ("zebra", True, None),
        ("fresh food", None, "apple"),
    ]
    assert [(event.label, event.known) for event in frame.events] == [("zebra", True), ("fresh food", False)]


@pytest.mark.parametrize("dog_prompt", ["dog", "Dogs"])
def test_evaluation_scores_prompts_as_known_classes(tmp_path, dog_prompt):
    objects = [("zebra", (20, 20, 80, 80)), ("dog", (120, 20, 180, 80))]
    data = write_coco(tmp_path / "test", [(IMAGE, objects)], ["dog", "zebra"])
    detector = FixedDetector(make_unknown(LEFT, zebra=1), make_dog(RIGHT, dog=1))
    metrics = kindof.evaluate(data.parent, model=detector.with_prompts(["zebra", dog_prompt])).metrics
    assert {row.name: row.ap for row in metrics.per_class if row.objects} == {dog_prompt: 100, "zebra": 100}


def test_baseline_keeps_the_class_that_a_prompt_renames(tmp_path):
    data = write_coco(tmp_path / "test", [(IMAGE, [("dog", (120, 20, 180, 80))])], ["dog"])
    detector = FixedDetector(make_dog(RIGHT, dog=1))
    report = kindof.evaluate(data.parent, model=detector.with_prompts("Dogs"), against=detector)
    assert report.metrics.map == 100
    assert report.against["map"].value == 0


def test_shipped_nouns_cover_their_kinds_and_resolve_equally_in_an_export():
    vocabulary = load_vocabulary()
    spec = SEMANTIC_SPEC.model_copy(update={"classes": ["motorcycle"]})
    library = lexicon.ModelLexicon(spec, vocabulary, vocabulary.embeddings[0])
    assert vocabulary.find_index("tennis ball") in library.find_concept("sports ball").noun_indices
    stored = library.build_stored_lexicon([])
    names = ["wine glass", "wineglass", "Wine-Glass", "a photo of a penguin"]
    assert stored.resolve_texts(names) == library.resolve_texts(names)
    assert stored.find_class("motorbikes") == library.find_class("motorbikes") == 0


def test_stored_lexicon_interprets_names_as_the_library_does():
    library = FixedDetector().lexicon
    stored = StoredLexicon(**json.loads(json.dumps(library.build_stored_lexicon([])._asdict())))
    names = ["King_Penguin", "zebras", "animal", "poodles"]
    assert stored.resolve_texts(names) == library.resolve_texts(names)
    assert [stored.find_class(name) for name in ("Dogs", "automobile", "poodle")] == [0, 1, None]
    with pytest.raises(KindofError, match="no embedding of red car; add each to the --text"):
        stored.resolve_texts(["zebra", "red car"])


def test_predict_writes_prompts_as_classes_and_resumes_only_with_the_same_ones(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    detector = FixedDetector(make_unknown(LEFT, zebra=1), make_unknown(RIGHT, helmet=1))
    options = {"model": detector, "out": tmp_path / "out", "format": "coco", "classes": "animal"}
    kindof.predict(tmp_path / "a.png", text="zebra,helmet", **options)
    (index_path,) = (tmp_path / "out").rglob("*.json")
    content = json.loads(index_path.read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert [names[annotation["category_id"]] for annotation in content["annotations"]] == ["zebra"]
    assert kindof.predict(tmp_path / "a.png", text="zebra,helmet", resume=True, **options).known == 1
    with pytest.raises(KindofError, match="other options"):
        kindof.predict(tmp_path / "a.png", text="zebra,apple", resume=True, **options)


@pytest.mark.parametrize("text", ["animal", "Animal"])
def test_classes_selects_both_a_group_and_the_prompt_of_its_name(tmp_path, text):
    IMAGE.save(tmp_path / "a.png")
    weak_zebra = make_unknown((0.45, 0, 0.55, 0.2), zebra=0.45, sky=0.55)
    detector = FixedDetector(make_unknown(LEFT, zebra=1), make_dog(RIGHT, dog=1), weak_zebra)
    options = {"out": tmp_path / "out", "format": "yolo", "classes": "animal", "threshold": 0}
    summary = kindof.predict(tmp_path / "a.png", model=detector, text=text, **options)
    assert (summary.known, summary.unknown, summary.problems) == (3, 1, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": [" "]}, "must be a name"),
        ({"text": ["caf\udce9"]}, "must be a name"),
        ({"text": [3]}, "must be a name"),
        ({"text": 3}, "string or a list"),
        ({"text": "a" * 201}, "more than 200 characters"),
        ({"text": map(str, range(10**9))}, "limit is 1,000"),
        ({"examples": [IMAGE]}, "must map each name"),
        ({"examples": {"a": []}}, "has no example"),
        ({"examples": {"a": [3]}}, "must be an image"),
        ({"examples": {"a": [IMAGE] * 1001}}, "limit is 1,000"),
        ({"examples": {"a": [(IMAGE, (1, 2, 3))]}}, "left, top, right and bottom"),
        ({"examples": {"a": [(IMAGE, (50, 50, 20, 20))]}}, "right > left"),
        ({"examples": {"a": [(IMAGE, (0, 0, np.nan, 20))]}}, "right > left"),
        ({"examples": {"a": [(IMAGE, (0.1, 0.1, 0.9, 0.9))]}}, "in pixels"),
        ({"examples": {"a": [(IMAGE, (190, 0, 400, 50))]}}, "outside its 200 x 100 image"),
        ({"examples": {"a": ["absent.jpg"]}}, "absent.jpg"),
    ],
)
def test_invalid_prompt_is_rejected(options, message):
    with pytest.raises(KindofError, match=message):
        FixedDetector().with_prompts(**options)


def test_example_options_are_parsed(tmp_path):
    (tmp_path / "b@2").touch()
    values = [f"our mug={tmp_path}/a=1@2x.jpg@1,2,30.5,40", f"Our_Mug={tmp_path}/b@2"]
    (request,) = parse_prompts("our mug", parse_example_options(values))
    assert request == (
        "our mug",
        True,
        [(tmp_path / "a=1@2x.jpg", (1, 2, 30.5, 40)), (tmp_path / "b@2", None)],
    )
    for value in ("a.jpg", "=a.jpg", "mug=", "mug=a.jpg@1,,2,3"):
        with pytest.raises(KindofError, match="must be NAME=IMAGE"):
            parse_example_options([value])
