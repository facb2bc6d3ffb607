"""pip install onnxruntime numpy pillow, and then: python example.py photo.jpg"""

import sys
from pathlib import Path

from kindof_onnx import Detector

detector = Detector(Path(__file__).parent)
for result in detector.predict(sys.argv[1]):
    print(result.label if result.known else f"unknown {result.label}", result.score, result.box)
