"""The server's throughput under many clients relative to the library's, its /health latency and its memory.

python -m benchmarks.speed.serving IMAGES [--model M] [--clients N] [--requests N] [--rounds N]

The server is `kindof serve`, in a subprocess. Its memory is read from /proc, so this needs Linux.
"""

import re
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path

import cyclopts
import numpy as np

from kindof import Detector
from kindof.data import find_images
from kindof.server.uploads import UploadLimits, get_thread_count

BOUNDARY = "kindof-benchmark-boundary"
PART_HEADER = (
    f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'.encode()
)


@contextmanager
def run_server(model: str) -> Iterator[tuple[int, int]]:
    """Start `kindof serve`, and yield its process id and port."""
    command = [sys.executable, "-m", "kindof", "serve", "--model", model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            match = next(
                filter(None, (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr))
            )
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield process.pid, int(match[1])
        finally:
            process.terminate()


def send_request(port: int, image: bytes | None = None) -> tuple[int, float]:
    """Return the status and seconds of /predict for `image`, or of /health. `http.client` uses little CPU."""
    start = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        if image is None:
            connection.request("GET", "/health")
        else:
            body = PART_HEADER + image + f"\r\n--{BOUNDARY}--\r\n".encode()
            connection.request(
                "POST", "/predict", body, {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
            )
        response = connection.getresponse()
        response.read()
    return response.status, time.perf_counter() - start


def time_threaded(function: Callable[[bytes], object], images: Sequence[bytes], thread_count: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(function, images))
    return time.perf_counter() - start


@contextmanager
def poll_health(port: int, responses: list[tuple[int, float]]) -> Iterator[None]:
    """Request /health ten times per second, appending to `responses`."""
    done = threading.Event()

    def poll_until_done() -> None:
        while not done.wait(0.1):
            responses.append(send_request(port))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(poll_until_done)
        try:
            yield
        finally:
            done.set()
        future.result()


def read_resident_megabytes(process_id: int) -> int:
    return int(Path(f"/proc/{process_id}/status").read_text().split("VmRSS:")[1].split()[0]) // 1024


def format_latencies(responses: Sequence[tuple[int, float]]) -> str:
    statuses, times = zip(*responses, strict=True)
    median, p99, maximum = 1000 * np.percentile(times, [50, 99, 100])
    return f"{dict(Counter(statuses))}; median {median:.1f} ms, 99th percentile {p99:.1f}, max {maximum:.1f}"


def main(
    images: str, *, model: str = "coco", clients: int = 16, requests: int = 2000, rounds: int = 10
) -> None:
    """Interleave the server with the library, which gets a quarter as many images in each round."""
    contents = [file.read_bytes() for file in find_images(images)[:50]]
    server_images = list(islice(cycle(contents), max(1, requests // rounds)))
    library_images = server_images[: max(1, len(server_images) // 4)]
    detector = Detector.load(model, device="cpu")
    thread_count = get_thread_count(detector)
    seconds_per_image: dict[str, float] = defaultdict(float)
    predictions: list[tuple[int, float]] = []
    health: list[tuple[int, float]] = []
    memory = []
    with run_server(model) as (process_id, port):
        time_threaded(detector.predict, contents[:thread_count], thread_count)
        time_threaded(lambda image: send_request(port, image), contents[:thread_count], thread_count)
        for _ in range(rounds):
            for count in (1, thread_count):
                seconds = time_threaded(detector.predict, library_images, count)
                seconds_per_image[f"library, {count} threads"] += seconds / len(library_images)
            with poll_health(port, health):
                seconds = time_threaded(
                    lambda image: predictions.append(send_request(port, image)), server_images, clients
                )
            seconds_per_image["server"] += seconds / len(server_images)
            memory.append(read_resident_megabytes(process_id))
        with ThreadPoolExecutor(2 * UploadLimits.queue) as pool:
            burst = list(
                pool.map(lambda image: send_request(port, image), contents[:1] * 2 * UploadLimits.queue)
            )

    for name, total in seconds_per_image.items():
        print(f"{name}: {rounds / total:.2f} images per second")
    server_seconds = seconds_per_image.pop("server")
    print(f"server rate / best library rate: {min(seconds_per_image.values()) / server_seconds:.1%}")
    print(f"/predict from {clients} clients: {format_latencies(predictions)}")
    print(f"/health meanwhile: {format_latencies(health)}")
    print(f"resident MB after every {len(server_images)} requests: {memory}")
    rejected = [response for response in burst if response[0] != 200]
    print(f"rejected, of {len(burst)} at once: {format_latencies(rejected) if rejected else 'none'}")


if __name__ == "__main__":
    cyclopts.run(main)
