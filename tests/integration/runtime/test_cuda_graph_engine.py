"""The split of a model into two CUDA graphs, checked on a CPU. `tests/test_gpu.py` runs the real capture."""

import torch

from kindof.config.model_spec import ModelSpec
from kindof.model.module import Model
from kindof.networks.build import build_backbone
from kindof.runtime import cuda_graph_engine


class EagerGraph:
    """Has the static input buffers of a captured graph, but calls `function` at each replay."""

    def __init__(self, function, *inputs):
        self.function = function
        self.buffers = inputs

    def replay(self, *inputs):
        for buffer, tensor in zip(self.buffers, inputs, strict=False):
            buffer.copy_(tensor)
        return self.function(*self.buffers)


@torch.inference_mode()
def test_split_model_matches_full_model_on_new_features(shapes_model, monkeypatch):
    monkeypatch.setattr(cuda_graph_engine, "_CapturedGraph", EagerGraph)
    spec = ModelSpec.load(shapes_model)
    model = Model.load(shapes_model, spec)
    backbone = build_backbone(spec.backbone)
    feature_buffer = backbone(torch.zeros(1, 112, 112, 3, dtype=torch.uint8))
    compute_outputs = cuda_graph_engine._capture_model(model, feature_buffer)
    pixels = torch.randint(256, (1, 112, 112, 3), dtype=torch.uint8, generator=torch.Generator())
    feature_buffer.copy_(backbone(pixels))
    torch.testing.assert_close(compute_outputs()._asdict(), model(feature_buffer)._asdict())
