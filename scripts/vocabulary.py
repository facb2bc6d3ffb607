"""Write the shipped vocabulary's files, with SigLIP 2's text encoder.

    python scripts/vocabulary.py teachers lvis_v1_categories.json
    python scripts/vocabulary.py nouns lvis_v1_categories.json

The teachers' things are LVIS's categories, with their WordNet senses. The other lists are model-written.
The shipped models are distilled against the teachers' file, so only `nouns` is rewritten to add a noun.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from kindof.semantics import PART, STUFF, THING, siglip
from kindof.semantics.text import get_text_cache_path
from kindof.system.cache import read_cache_entry, write_cache_entry
from kindof.taxonomy import load_shipped_taxonomy, load_wordnet
from kindof.taxonomy.grouping import load_base_groups
from kindof.taxonomy.vocabulary import NOUNS_PATH, TEACHER_VOCABULARY_PATH

ROOT_SENSE = "entity.n.01"
# Things that LVIS lacks, or whose LVIS sense is not in WordNet.
EXTRA_SENSES = {
    "man": "man.n.01",
    "woman": "woman.n.01",
    "child": "child.n.01",
    "potted plant": "houseplant.n.01",
    "hot dog": "hotdog.n.02",
    "stop sign": "street_sign.n.01",
}
PART_NAMES = """
human face, human head, hair, human arm, human hand, human leg, human foot, human neck, human ear,
human eye, human nose, human mouth, finger, elbow, knee, shoulder, beard, sleeve, collar, pocket,
animal head, animal leg, animal ear, animal tail, animal eye, animal nose, paw, hoof, mane, beak, bird wing,
dog's head, cat's face, horse's head, cow's head, wheel, tire, windshield, car window, car door, headlight,
taillight, bumper, license plate, side mirror, bus window, train window, airplane wing, airplane tail,
jet engine, handlebar, bicycle seat, chair leg, table leg, armrest, chair back, handle, knob, button, hinge,
drawer, cabinet door, logo, lettering, number, label, stripe, shirt, t-shirt, jacket, trousers, jeans,
shorts, dress, skirt, sweater, coat, sock, suit, jersey, uniform, blouse, window, window pane, door, roof,
leaf, branch, tile, brick, plank, pajamas, polo shirt, short pants, ski parka, sweatshirt, swimsuit,
tank top, underwear, vest, wet suit, jean, dress suit, bridal gown, blinker, brake light, rearview mirror,
windshield wiper, bolt, latch, strap, tag, crumb, belt buckle, reflector, crossbar, cover, control,
cardigan, turtleneck, leggings, tights, sweat pants, overalls, blazer, tux, nightshirt, sportswear, wig,
cornice, bait, fender, wagon wheel
"""
STUFF_NAMES = """
sky, cloud, grass, lawn, field, dirt, sand, gravel, snow, water, sea, wave, river, road, pavement,
road marking, railway track, floor, wooden floor, tiled floor, carpet, wall, brick wall, tiled wall,
ceiling, tree, forest, bushes, foliage, mountain, hill, rock, building, house, fence, railing, stairs,
bridge, platform, tennis court, playing field, countertop, table surface, shadow, reflection, glare, blur,
darkness, plain background, texture, fabric, fur, skin, metal surface, wood grain, concrete, crowd,
street scene, room interior, landscape
"""


# Groups that are also specific enough to be a guess.
NOUN_GROUPS = {"person", "bird", "fish", "insect", "tree", "flower", "plant", "building", "road", "sign"}
KINDS = {"thing": THING, "group": THING, "part": PART, "stuff": STUFF}
app = cyclopts.App()


class Entry(NamedTuple):
    """A row of the vocabulary."""

    label: str  # the name without LVIS's qualifier
    kind: int
    sense: str
    is_group: bool = False


def list_teacher_entries(categories_path: Path) -> dict[str, Entry]:
    """Return the teachers' entries by name. A part or stuff has the root sense."""
    entries: dict[str, Entry] = {}
    for category in json.loads(categories_path.read_bytes()):
        name = re.sub(r"[_()]+", " ", category["name"]).split("  ")[0].strip().lower()
        label = category["name"].partition("(")[0].replace("_", " ").strip().lower()
        entries.setdefault(name, Entry(label, THING, category["synset"]))
    entries |= {name: Entry(name, THING, sense) for name, sense in EXTRA_SENSES.items()}
    for kind, names in ((PART, PART_NAMES), (STUFF, STUFF_NAMES)):
        entries |= {name: Entry(name, kind, ROOT_SENSE) for name in map(str.strip, names.split(","))}
    return entries


def list_noun_entries() -> dict[str, Entry]:
    """Return the entries of the shipped taxonomies' groups, and of `vocabulary.txt`, by name."""
    entries: dict[str, Entry] = {}
    for taxonomy in (load_base_groups(), load_shipped_taxonomy()):
        for name in filter(lambda name: name in taxonomy.senses, taxonomy.groups | taxonomy.senses):
            sense = next(iter(taxonomy.senses[name]), "artifact.n.01")
            entries.setdefault(name, Entry(name, THING, sense, is_group=name not in NOUN_GROUPS))
    text = Path(__file__).with_suffix(".txt").read_text()
    for kind, hypernyms, nouns in re.findall(r"^\[(\w+) (.*)\]\n([^\[]*)", text, re.MULTILINE):
        for noun in nouns.split(","):
            name, _, sense = noun.strip().partition("=")
            sense = sense or find_sense(name, hypernyms.split())
            entries[name] = Entry(name, KINDS[kind], sense, kind == "group")
    return entries


def find_sense(name: str, hypernyms: list[str]) -> str:
    """Return the first sense of `name`, or else of its last words, under `hypernyms`; else the first one."""
    wordnet = load_wordnet()
    words = name.split()
    senses = wordnet.find_senses(name)
    if len(senses) == 1 and "physical_entity.n.01" in wordnet.get_ancestors(senses[0]):
        return senses[0]
    for start in range(len(words)):
        for hypernym in hypernyms:
            for sense in wordnet.find_senses(" ".join(words[start:])):
                if hypernym in wordnet.get_ancestors(sense) and not wordnet.is_instance(sense):
                    return sense
    return hypernyms[0]


def list_all_entries(categories_path: Path) -> dict[str, Entry]:
    """Return the teachers' entries, with their kinds and any valid senses, followed by the other nouns."""
    entries = list_teacher_entries(categories_path)
    for name, noun in list_noun_entries().items():
        entry = entries.get(name, noun)
        sense = noun.sense if entry.sense == ROOT_SENSE else entry.sense
        entries[name] = entry._replace(sense=sense, is_group=noun.is_group)
    return entries


def embed_names(names: list[str]) -> np.ndarray:
    """Return the encoder's embeddings [len(names), E]. They are cached, so an interrupted run resumes."""
    missing = [name for name in names if read_cache_entry(get_text_cache_path(name)) is None]
    for name, embedding in zip(missing, siglip.encode_phrases(missing, "the vocabulary"), strict=False):
        write_cache_entry(get_text_cache_path(name), embedding.tobytes())
    return np.array([np.frombuffer(read_cache_entry(get_text_cache_path(n)), np.float32) for n in names])


def build_metadata(entries: dict[str, Entry]) -> dict[str, str]:
    return {
        "names": "\n".join(entries),
        "kinds": " ".join(str(entry.kind) for entry in entries.values()),
        "senses": " ".join(entry.sense for entry in entries.values()),
    }


@app.command(name="teachers")
def write_teacher_vocabulary(categories: Path, *, out: Path = TEACHER_VOCABULARY_PATH) -> None:
    entries = list_teacher_entries(categories)
    save_file({"vocabulary": embed_names(list(entries)).astype(np.float16)}, out, build_metadata(entries))


@app.command(name="nouns")
def write_nouns(categories: Path, *, out: Path = NOUNS_PATH) -> None:
    entries = list_all_entries(categories)
    with safe_open(TEACHER_VOCABULARY_PATH, "np") as file:
        teacher_names = file.metadata()["names"].split("\n")
    assert list(entries)[: len(teacher_names)] == teacher_names
    embeddings = embed_names(list(entries)[len(teacher_names) :])
    center = embeddings.mean(axis=0)
    scales = np.abs(embeddings - center).max(axis=0) / 127
    tensors = {
        "offsets": np.round((embeddings - center) / scales).astype(np.int8),
        "center": center,
        "scales": scales,
        "is_group": np.array([entry.is_group for entry in entries.values()]),
    }
    display_names = {name: entry.label for name, entry in entries.items() if entry.label != name}
    save_file(tensors, out, build_metadata(entries) | {"display_names": json.dumps(display_names)})


if __name__ == "__main__":
    app()
