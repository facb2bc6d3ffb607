"""The purity of the top groups in an output directory of `discover`, measured with a dataset's labels.

python -m benchmarks.accuracy.discovery_purity DIR DATA [--model M] [--split S] [--top N]
"""

from collections import Counter, defaultdict
from pathlib import Path

import cyclopts

from benchmarks.tables import print_header, print_row
from kindof.config import ModelSpec
from kindof.data import DataSource
from kindof.model.files import find_model
from kindof.portable.box_ops import box_iou
from kindof.taxonomy import normalize_name

NO_LABEL = "no label"
MIN_IOU = 0.5
MIN_BOX_COUNT = 10
MIN_IMAGE_COUNT = 5
MIN_PURITY = 0.7


def main(directory: Path, data: Path, *, model: str = "voc", split: str = "train", top: int = 20) -> None:
    """Print each group's purity. A box takes the label with the highest IoU, and is impure without one.

    A group passes with 10 boxes from 5 images, of which 70% have one class that `model` does not know.
    """
    known_classes = {normalize_name(name) for name in ModelSpec.load(find_model(model)).classes}
    ground_truth = {sample.path.resolve(): sample for sample in DataSource(data).read_split(split).samples}
    discovered = DataSource(directory).read_split("all")
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    images = defaultdict(set)
    for sample in discovered.samples:
        truth = ground_truth[sample.path.resolve()]
        for group, ious in zip(sample.labels, box_iou(sample.boxes, truth.boxes) * ~truth.crowd, strict=True):
            label = truth.labels[ious.argmax()] if ious.max(initial=0) >= MIN_IOU else NO_LABEL
            label_counts[group][label] += 1
            images[group].add(sample.path)

    passing_labels = []
    print_header("group", "kind", "boxes", "images", "label", "purity", NO_LABEL)
    for group in discovered.classes[:top]:
        counts = label_counts[group]
        box_count = counts.total()
        image_count = len(images[group])
        unlabelled_fraction = counts.pop(NO_LABEL, 0) / box_count
        label, label_count = counts.most_common(1)[0] if counts else (NO_LABEL, 0)
        purity = label_count / box_count
        is_large = box_count >= MIN_BOX_COUNT and image_count >= MIN_IMAGE_COUNT
        if is_large and purity >= MIN_PURITY and normalize_name(label) not in known_classes:
            passing_labels.append(label)
        kind = discovered.supercategories.get(group, "")
        print_row(group, kind, box_count, image_count, label, f"{purity:.0%}", f"{unlabelled_fraction:.0%}")
    print(f"\n{len(set(passing_labels))} distinct classes pass: {', '.join(dict.fromkeys(passing_labels))}")


if __name__ == "__main__":
    cyclopts.run(main)
