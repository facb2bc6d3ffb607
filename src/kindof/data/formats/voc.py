"""PASCAL VOC XML, in the layouts of VOC, LabelImg, CVAT, labelme, PROB and Roboflow."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from kindof.data import layout
from kindof.data.dataset import Annotation, RawSample, RawSplit
from kindof.data.formats.coco_geometry import enclose_rotated_box
from kindof.data.layout import DataFormat, DirectoryIndex, SplitReaders, normalize_file_name, parse_path
from kindof.data.split_lists import (
    find_image_lists,
    find_image_sets,
    find_image_sets_root,
    is_unlisted_split,
    list_row_ids,
)
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.portable.image_io import IMAGE_SUFFIXES, MAX_PIXELS
from kindof.system.parsing import MAX_DOCUMENT_BYTES, read_bytes, read_lines
from kindof.system.progress import log

_ANNOTATION_DIRECTORY = re.compile(r"annotations?|labels?|xmls?", re.IGNORECASE)
_MULTIBYTE_ENCODING = re.compile(
    rb"""<\?xml[^>]*encoding=["'](gb\w+|big5|shift.jis|euc-\w+)""", re.IGNORECASE
)
CVAT_ROTATION_PATH = "attributes/attribute[name='rotation']/value"
_NO_BOX = (0, 0, 0, 0)  # validation drops and counts it


def _find_directory_splits(index: DirectoryIndex) -> SplitReaders:
    xml_files = index.find_files(".xml")
    if not xml_files:
        return {}
    image_sets = find_image_sets(index)
    image_lists = image_sets or find_image_lists(index)
    readers: SplitReaders = {name: partial(_read_image_sets, f, index) for name, f in image_lists.items()}
    files_by_split = defaultdict(list)
    for file in [] if image_sets else xml_files:
        files_by_split[layout.infer_split_name(file, index.root)].append(file)
    for name, files in files_by_split.items():
        if is_unlisted_split(name, image_lists):
            readers[name] = partial(_read_without_image_sets, files, index)
    return readers


def _read_image_sets(image_sets: list[Path], index: DirectoryIndex) -> RawSplit:
    listed_files: list[Path] = []
    empty_samples = []
    errors: list[str] = []
    index_xml_files = cache(partial(_index_xml_files, index))
    for image_set in image_sets:
        root = find_image_sets_root(image_set, index) or index.root
        files_by_id = index_xml_files(root)
        # CVAT writes no XML file for an image with no objects.
        is_from_cvat = (root / "labelmap.txt").is_file() and not index.unreadable_paths
        previous_files = set(listed_files)  # per-class lists repeat each other
        for line_number, line in read_lines(image_set):
            location = f"{image_set}, line {line_number}"
            file = _find_listed_file(line, files_by_id, location)
            name = parse_path(f"{line}.jpg")
            if file is None and is_from_cvat and (image := index.find_image(name, image_set)):
                empty_samples.append(RawSample(image, []))
            elif file is None:
                errors.append(f"{location}: there is no {parse_path(line)}.xml")
            elif file not in previous_files:
                listed_files.append(file)
    return RawSplit(_read_samples(listed_files, index) + empty_samples, errors=errors)


def _index_xml_files(index: DirectoryIndex, root: Path) -> dict[str, list[Path]]:
    """Map each suffix of the path of an XML file under `root`, exact and normalized, to the files."""
    files_by_id = defaultdict(list)
    for file in index.find_files(".xml"):
        if file.parts[: len(root.parts)] == root.parts:
            parts = (*file.parts[len(root.parts) : -1], file.stem)
            ids = ["/".join(parts[start:]) for start in range(len(parts))]
            for id_ in {*ids, *map(normalize_file_name, ids)}:
                files_by_id[id_].append(file)
    return files_by_id


def _find_listed_file(row: str, files_by_id: dict[str, list[Path]], location: str) -> Path | None:
    """Return the XML file for a list's `row`, which is an image id or a path under an image directory."""
    ids = list_row_ids(row)
    ids += [re.sub(r"(?i)^(.*/)?(jpeg)?images/", "", id_) for id_ in ids]
    for id_ in (*ids, *map(normalize_file_name, ids)):
        files = sorted(files_by_id.get(id_, []), key=lambda file: len(file.parts))
        if len(files) > 1:  # an id is relative to the annotation directory
            files = [file for file in files if len(file.parts) == len(files[0].parts)]
            files = [file for file in files if "Annotations" in file.parts] or files
            files = [file for file in files if file.stem == id_.rpartition("/")[2]] or files
        if len(files) > 1:
            raise KindofError(f"{location}: '{row}' could be {files[0]} or {files[1]}; give its directory")
        if files:
            return files[0]
    return None


def _read_without_image_sets(xml_files: list[Path], index: DirectoryIndex) -> RawSplit:
    """Read `xml_files`. An image with no XML file may be unlabelled, so it is not used as background."""
    samples = _read_samples(xml_files, index)
    used = {sample.path for sample in samples}
    directories = {path.parent for path in used}
    other_stems = {normalize_file_name(file.stem) for file in set(index.find_files(".xml")) - set(xml_files)}
    unused = [i for i in index.find_files(*IMAGE_SUFFIXES) if i.parent in directories and i not in used]
    if names := [image.name for image in unused if normalize_file_name(image.stem) not in other_stems]:
        message = (
            "%d of %d images have no XML file, and are not used: %s."
            " An XML file with no object marks an image as empty."
        )
        log.warning(message, len(names), len(names) + len(used), format_truncated_list(names, 3))
    return RawSplit(samples)


def _read_samples(xml_files: list[Path], index: DirectoryIndex) -> list[RawSample]:
    samples = []
    listed_directories = layout.collect_directory_suffixes(
        _infer_image_directory(file, index) / file.name for file in index.find_files(".xml")
    )
    files_by_image: dict[Path, Path] = {}
    for file in xml_files:
        with translate_read_errors(file, ParseError, LookupError):
            root = parse_xml(file)
            if root.tag != "annotation":
                continue
            annotations = [_parse_object(element) for element in root.findall("object")]  # not nested parts
            width, height = (round(_parse_number(root, f"size/{tag}", "0")) for tag in ("width", "height"))
            if max(width, height) > MAX_PIXELS:
                raise ValueError(f"its <size> exceeds {MAX_PIXELS:,} pixels")
        # <filename> is often stale, so the stem of the XML file has priority.
        declared = parse_path(root.findtext("filename") or f"{file.stem}.jpg")
        inferred = _infer_image_directory(file, index) / (file.stem + (declared.suffix or ".jpg"))
        image = index.find_image(inferred, file, listed_directories)
        if image is None and not file.with_name(f"{declared.stem}.xml").exists():  # not another file's image
            image = index.find_image(inferred.parent / declared.name, file, listed_directories)
        image = image or file.with_name(inferred.name)
        if (other := files_by_image.setdefault(image, file)).parent != file.parent:
            raise KindofError(f"{other} and {file} both describe {image}; remove one, or restore its image")
        samples.append(RawSample(image, annotations, (width, height), label_file=file))
    if {annotation.box for sample in samples for annotation in sample.annotations} == {_NO_BOX}:
        raise KindofError(f"{xml_files[0]}: no <object> has a <bndbox>; export the data set with boxes")
    if xml_files and not samples:
        raise KindofError(f"{xml_files[0]}: not PASCAL VOC XML; export the data set as COCO, VOC or YOLO")
    return samples


def _infer_image_directory(xml_file: Path, index: DirectoryIndex) -> PurePosixPath:
    """Return the directories of `xml_file` below its annotation directory, which its image shares."""
    parts = xml_file.parts[len(index.root.parts) : -1]
    ends = [end for end, part in enumerate(parts, 1) if _ANNOTATION_DIRECTORY.fullmatch(part)]
    return PurePosixPath(*parts[max(ends, default=0) :])


def parse_xml(file: Path) -> Element:
    """Return the root of `file`. Raises `ValueError` or `ParseError` if it is invalid."""
    content = read_bytes(file, MAX_DOCUMENT_BYTES)
    declaration = _MULTIBYTE_ENCODING.match(content)  # expat cannot decode these
    try:  # a DTD can expand text through default attributes as well as through entities
        return fromstring(
            content.decode(declaration[1].decode()) if declaration else content, forbid_dtd=True
        )
    except DefusedXmlException:
        raise ValueError("it has a <!DOCTYPE>, which VOC does not use; remove it") from None


def _parse_object(element: Element) -> Annotation:
    name = (element.findtext("name") or "").strip()
    if not name:
        raise ValueError("an <object> has no <name>")
    if not element.findall("bndbox/*"):
        return Annotation(name, _NO_BOX)
    x1, y1, x2, y2 = (_parse_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    box: tuple[float, ...] = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
    with suppress(ValueError):  # a user's own attribute of this name may be text
        if degrees := _parse_number(element, CVAT_ROTATION_PATH, "0"):
            box = enclose_rotated_box(box, degrees)
    return Annotation(name, box, difficult=is_difficult)


def _parse_number(element: Element, path: str, default: str = "") -> float:
    text = (element.findtext(path) or "").strip() or default
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ValueError(f"<{path}> is '{text}', not a number")


FORMAT = DataFormat("VOC XML", _find_directory_splits)
