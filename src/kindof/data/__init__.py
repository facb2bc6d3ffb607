"""Data sets, image collections and predictions files, read into one validated form."""

# ruff: noqa: F401
from kindof.data.dataset import Dataset, Sample
from kindof.data.fingerprints import (
    NEAR_DUPLICATE_DISTANCE,
    Fingerprint,
    SeenImage,
    compute_fingerprint,
    count_seen_images,
    group_near_duplicates,
    is_near_duplicate,
    load_fingerprints,
    save_fingerprints,
)
from kindof.data.layout import are_in_different_splits
from kindof.data.predictions import read_predictions
from kindof.data.reader import DataSource, InMemoryDataset
from kindof.data.sources import (
    VIDEO_SUFFIXES,
    LiveSource,
    find_images,
    is_video,
    make_missing_source_error,
    parse_live_source,
    to_path_list,
)
