"""Runs the export in the working directory through its example. Reads and writes JSON."""

import json
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from io import StringIO
from pathlib import Path

for name in ("kindof", "torch", "pydantic"):
    sys.modules[name] = None  # type: ignore[assignment]  # so that importing it fails

images, cases, thread_count = json.load(sys.stdin)
sys.path.insert(0, str(Path.cwd()))
sys.argv = ["example.py", images[0]]
with redirect_stdout(StringIO()):
    detector = runpy.run_path("example.py")["detector"]
if thread_count:
    options = sys.modules["onnxruntime"].SessionOptions()
    options.intra_op_num_threads = thread_count
    detector = type(detector)(Path.cwd(), sess_options=options)
for image in images:
    results = [detector.predict(image, threshold=threshold, text=text) for threshold, text in cases]
    print(json.dumps([list(map(asdict, detections)) for detections in results]))
