import numpy as np
import pytest
from support.samples import make_shape_images

from kindof.data import Fingerprint, SeenImage, compute_fingerprint, count_seen_images, group_near_duplicates
from kindof.data.fingerprints import ImageRole


def test_near_duplicates_share_a_group(tmp_path):
    first, second, third = (image for image, _ in make_shape_images(3, seed=0))
    images = {"a.png": first, "b.png": second, "small.jpg": first.resize((80, 60))}
    images |= {"c.rf.1.png": third, "c.rf.2.png": third.rotate(90)}
    for name, image in images.items():
        image.save(tmp_path / name)
    hashes = [compute_fingerprint(tmp_path / name).perceptual_hash for name in images]
    group_ids = group_near_duplicates(hashes, list(images))
    assert np.unique(group_ids, return_inverse=True)[1].tolist() == [0, 1, 0, 2, 2]


@pytest.mark.parametrize(
    ("stored_count", "near_count", "expected"), [(100, 1, 2), (100_000, 2, 1), (100_000, 4, 5)]
)
def test_near_duplicates_count_only_above_chance_and_exact_ones_always(stored_count, near_count, expected):
    """1,000 images and 100,000 stored ones give a limit of 3 matches by chance."""
    hashes = np.random.default_rng(0).integers(2**62, size=stored_count + 1000).tolist()
    stored = [SeenImage(index + 1, hashes[index], ImageRole.TRAINING) for index in range(stored_count)]
    exact = Fingerprint(f"{1:016x}", hashes[0])
    near = [Fingerprint("f" * 16, hash_ ^ 3) for hash_ in hashes[1 : 1 + near_count]]
    unrelated = [Fingerprint("f" * 16, hash_) for hash_ in hashes[stored_count + 1 + near_count :]]
    assert count_seen_images([exact, *near, *unrelated], stored).training == expected
