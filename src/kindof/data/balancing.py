"""Selection of a subset of images that covers every class as evenly as possible."""

from collections import Counter
from collections.abc import Collection, Sequence


def select_balanced_indices(classes_by_image: Sequence[Collection[str]], count: int) -> list[int]:
    """Return `count` indices of `classes_by_image`: each class's first image, then each one's second, etc."""
    image_counts = Counter[str]()
    ranks = []
    for classes in classes_by_image:
        ranks.append(min((image_counts[name] for name in classes), default=len(classes_by_image)))
        image_counts.update(classes)
    return sorted(range(len(ranks)), key=ranks.__getitem__)[:count]
