import numpy as np
import pytest

from kindof.model.feature_memory import FeatureMemory


def test_memory_is_quantized_to_four_bits_only_once(tmp_path):
    embeddings = np.random.default_rng(0).normal(np.arange(8), np.arange(1, 9), (4000, 8)).astype("f")
    FeatureMemory(embeddings, np.ones((4000, 5), "f"), np.arange(4000)).save(tmp_path)
    stored = FeatureMemory.load(tmp_path)
    errors = (stored.embeddings - embeddings).var(axis=0) / embeddings.var(axis=0)
    assert errors == pytest.approx(0.0115, abs=0.003)  # Max (1960), for 16 uniform levels
    stored.save(tmp_path)
    assert np.array_equal(FeatureMemory.load(tmp_path).embeddings, stored.embeddings)
