"""Which copy of its graphs an `OpenVinoEngine` runs, with the graphs replaced by fakes."""

import threading
from concurrent.futures import ThreadPoolExecutor

from kindof.portable.outputs import OUTPUT_NAMES
from kindof.runtime import openvino_cpu, openvino_engine


class FakeGraph:
    """Every output is the name of the copy that ran. An input that is an event delays the call."""

    key = "key"
    is_loaded = False

    def __init__(self, output_names):
        self.output_names = output_names
        self.started = threading.Event()

    def load(self):
        self.is_loaded = True

    def unload(self):
        self.is_loaded = False

    def __call__(self, inputs):
        self.load()
        self.started.set()
        if isinstance(inputs, threading.Event):
            inputs.wait(0.1)
        return dict.fromkeys(self.output_names, "all cores")

    def compile_streams(self, stream_count):
        assert not self.is_loaded
        return lambda _: dict.fromkeys(self.output_names, "stream")


def test_concurrent_calls_free_the_first_copy_and_sequential_calls_reload_it(monkeypatch):
    monkeypatch.setattr(openvino_cpu, "get_core_count", lambda _: 8)
    backbone = FakeGraph(["features"])
    engine = openvino_engine.OpenVinoEngine(backbone, FakeGraph(OUTPUT_NAMES), None)
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(engine, threading.Event())
        backbone.started.wait()
        assert engine(None).boxes == "stream"
        assert first.result().boxes == "all cores"
    assert not backbone.is_loaded
    assert [engine(None).boxes for _ in range(6)] == ["stream"] * 4 + ["all cores"] * 2
