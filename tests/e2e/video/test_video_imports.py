import subprocess
import sys

from support.videos import make_frame_image, write_walk_video

SCRIPT = """
import sys, kindof
from kindof.config import ModelSpec
from kindof.inference.detector import ImageOutputs
from kindof.model.files import find_model

class EmptyDetector(kindof.Detector):
    spec = ModelSpec.load(find_model("coco"))
    threads = None
    lanes = 1
    def __init__(self): pass
    def run_model(self, source): return ImageOutputs(source, 96, 64, None)
    def postprocess(self, image_outputs, threshold): return kindof.Detections(None, 96, 64, ())

assert kindof.predict("a.png", model=EmptyDetector()).images == 1
assert "av" not in sys.modules
assert kindof.predict("walk.mp4", model=EmptyDetector()).frames == 20
assert "torch" not in sys.modules
"""


def test_av_is_imported_only_for_video_and_pytorch_never(tmp_path):
    write_walk_video(tmp_path / "walk.mp4")
    make_frame_image().save(tmp_path / "a.png")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
