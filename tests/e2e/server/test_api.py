"""The HTTP API of a running server."""

import io
import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock
from PIL import Image
from support.fake_server import run_fake_server, write_audit_directory
from support.samples import make_shape_images
from support.servers import (
    TIMEOUT_SECONDS,
    UNKNOWN_CLASS_COLORS,
    create_client,
    encode_image,
    run_server,
    write_discovery_directory,
)
from support.waiting import wait_until

from kindof import Detector
from kindof.cli import run_command
from kindof.data import DataSource
from kindof.discovery import Review
from kindof.server import uploads
from kindof.server.access import AccessPolicy

TOKEN = "0123456789abcdef"
IMAGE = encode_image(make_shape_images(1, 5)[0][0])


def post_image(client, content=IMAGE, **options):
    return client.post("/predict", files={"image": ("süd <1>.png", content)}, **options)


def get_error(response):
    return response.status_code, response.json()["detail"]


@pytest.fixture(scope="module")
def review_directory(tmp_path_factory):
    return write_discovery_directory(tmp_path_factory.mktemp("review"))


@pytest.fixture(scope="module")
def client(shapes_model, review_directory):
    with run_server(shapes_model, review_directory, megabytes=0.5, megapixels=1, queue=6) as client:
        yield client


@pytest.fixture
def prediction_gate(monkeypatch):
    """An event that blocks `Detector.predict` until it is set. `detectors` lists the callers."""
    prediction_gate = threading.Event()
    original_predict = Detector.predict

    def predict_when_released(self, *arguments, **options):
        prediction_gate.detectors.append(self)
        prediction_gate.wait(TIMEOUT_SECONDS)
        return original_predict(self, *arguments, **options)

    prediction_gate.detectors = []
    monkeypatch.setattr(Detector, "predict", predict_when_released)
    yield prediction_gate
    prediction_gate.set()


def begin_upload(client, length):
    """Return a socket that has sent the headers of an upload of `length` bytes, and no body."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), TIMEOUT_SECONDS)
    headers = f"Host: localhost\r\nContent-Length: {length}\r\nContent-Type: multipart/form-data; boundary=b"
    connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


def get_queued_count(client):
    return client.get("/health").json()["queued"]


def test_predictions_equal_those_of_detector(client, shapes_model):
    detector = Detector.load(shapes_model, device="cpu", compiled=False)
    file_name = {"image": "süd <1>.png"}
    assert len(detector.predict(IMAGE).known) == 2
    assert post_image(client).json() == detector.predict(IMAGE).to_dict() | file_name
    with_profiles = post_image(client, params={"threshold": 0, "profiles": True}).json()
    assert with_profiles == detector.predict(IMAGE, threshold=0).to_dict(profiles=True) | file_name


def test_model_and_openapi_routes_describe_server(client, shapes_model):
    model = client.get("/model").json()
    assert model["classes"] == ["red", "blue"]
    assert model["taxonomy"] == json.loads((shapes_model / "model.json").read_bytes())["groups"]
    form = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    assert form["multipart/form-data"]["schema"]["required"] == ["image"]
    assert (
        "default-src 'self'" in client.get("/docs", follow_redirects=True).headers["content-security-policy"]
    )


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"just text", 415, "not an image in a supported format (JPEG, PNG"),
        (b"", 415, "not an image"),
        (encode_image(Image.new("RGB", (8, 8)), "AVIF").replace(b"av01", b"none"), 415, "not an image"),
        (IMAGE[: len(IMAGE) // 2], 400, "truncated"),
        (IMAGE + bytes(500_000), 413, "the upload exceeds the limit of 0.5 MB"),
        (encode_image(Image.new("1", (1001, 1000))), 413, "the image exceeds the limit of 1 megapixels"),
        (b"P5 60000 60000 255 ", 413, "the image exceeds the limit of 1 megapixels"),
    ],
    ids=["text", "empty", "damaged", "truncated", "bytes", "pixels", "bomb"],
)
def test_invalid_upload_is_rejected(client, content, status, message):
    response = post_image(client, content)
    assert response.status_code == status
    assert message in response.json()["detail"]
    assert get_queued_count(client) == 0


def test_invalid_request_is_rejected(client):
    message = "send a file as the multipart field 'image', as in curl -F image=@a.jpg"
    assert get_error(client.post("/predict", content=IMAGE)) == (400, message)
    assert get_error(client.post("/predict", data={"image": "a.png"})) == (400, message)
    assert get_error(client.post("/predict", files={"photo": IMAGE})) == (400, message)
    assert post_image(client, data={"text": "owl"}).status_code == 400  # a strict model has no prompts
    response = post_image(client, params={"threshold": 2})
    assert get_error(response) == (422, "query.threshold: Input should be less than or equal to 1")


def test_oversized_body_is_rejected_by_header_or_while_streaming(client):
    with begin_upload(client, 10**9) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    start = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    chunks = iter([start, *[bytes(100_000)] * 6])
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert client.post("/predict", content=chunks, headers=headers).status_code == 413


def test_full_queue_rejects_immediately_while_health_responds(client, prediction_gate):
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(post_image, client) for _ in range(6)]
        wait_until(
            lambda: get_queued_count(client) == 6 and len(prediction_gate.detectors) > 1
        )  # several threads
        with begin_upload(client, 1000) as connection:
            status_line = connection.recv(12)
        rejected = post_image(client)
        prediction_gate.set()
    assert (status_line, rejected.status_code, rejected.headers["retry-after"]) == (b"HTTP/1.1 503", 503, "1")
    assert [future.result().status_code for future in futures] == [200] * 6
    assert get_queued_count(client) == 0


def test_disconnected_or_stalled_client_frees_queue_slot(client, monkeypatch):
    with begin_upload(client, 1000):
        wait_until(lambda: get_queued_count(client) == 1)
    wait_until(lambda: get_queued_count(client) == 0)
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0)
    with begin_upload(client, 1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "localhost:port"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, status):
    assert client.get("/review", headers=headers).status_code == status


@pytest.mark.parametrize("write_directory", [write_discovery_directory, write_audit_directory])
def test_every_api_route_checks_the_token_and_the_origin(write_directory, tmp_path):
    cross_origin_headers = {"Authorization": f"Bearer {TOKEN}", "Origin": "http://site.example"}
    with run_fake_server(write_directory(tmp_path), access_policy=AccessPolicy(token=TOKEN)) as client:
        paths = client.get("/openapi.json").json()["paths"]
        del paths["/health"]
        assert any(path.endswith("/undo") for path in paths)
        for path, methods in paths.items():
            for method in methods:
                assert client.request(method, path).status_code == 401, path
                assert client.request(method, path, headers=cross_origin_headers).status_code == 403, path


def test_token_is_required_except_for_page_and_health():
    with run_fake_server(access_policy=AccessPolicy("0.0.0.0", TOKEN, ["Cameras.example"])) as client:
        message = "a token is required; send the header 'Authorization: Bearer TOKEN'"
        assert get_error(post_image(client)) == (401, message)
        assert get_error(post_image(client, headers={"Authorization": "Bearer no"})) == (
            401,
            "the token is invalid",
        )
        for path in "/", "/page/main.js", "/health":
            assert client.get(path).status_code == 200
        auth_headers = {"Authorization": f"Bearer {TOKEN}"}
        for host, status in {"cameras.example": 200, "192.0.2.1:80": 200, "site.example": 403}.items():
            assert post_image(client, headers=auth_headers | {"Host": host}).status_code == status
        document = client.get("/openapi.json").json()
        assert document["components"]["securitySchemes"] == {"token": {"type": "http", "scheme": "bearer"}}
        assert (document["security"], document["paths"]["/health"]["get"]["security"]) == (
            [{"token": []}],
            [],
        )
        assert TOKEN not in client.post("/sign-in", headers=auth_headers).headers["set-cookie"]
        assert client.get("/model").status_code == 200


def test_only_reviewed_images_are_served(client, review_directory):
    (review_directory / "images" / "secret.png").write_bytes(IMAGE)
    run_url = f"/review/{client.get('/review').json()['run']}"
    assert Image.open(io.BytesIO(client.get(f"{run_url}/photographs/1").content)).size == (160, 120)
    status_code, message = get_error(client.get(f"{run_url}/photographs/99"))
    assert status_code == 404
    assert "99" in message
    not_found = 404, "path not found; only the API, the page and reviewed images are served"
    for path in (
        f"{run_url}/photographs/secret.png",
        f"{run_url}/crops/..%2Fgroups.json",
        "/page/..%2Fapplication.py",
    ):
        assert get_error(client.get(path)) == not_found


def test_stale_run_id_and_empty_review_are_rejected(client, review_directory):
    assert client.post("/review/0123456789ab/groups/1/dismiss").status_code == 409
    assert get_error(client.post("/learn")) == (
        400,
        "the review has no labelled box; name or dismiss a group first",
    )


def test_running_request_keeps_its_model_during_switch(shapes_model, tmp_path, prediction_gate):
    review_directory = write_discovery_directory(tmp_path)
    for name in "lesson-1", "lesson-2":
        shutil.copytree(shapes_model, review_directory / "models" / name)
    (review_directory / "models/lesson-2/model.safetensors").write_bytes(b"damaged")
    with run_server(shapes_model, review_directory) as client, ThreadPoolExecutor() as pool:
        future = pool.submit(post_image, client)
        wait_until(lambda: prediction_gate.detectors)
        statuses = [client.post("/learn/serve", json={"number": n}).status_code for n in (1, 2, 3)]
        prediction_gate.set()
        assert statuses == [200, 400, 400]
        assert (future.result().status_code, post_image(client).status_code) == (200, 200)
    assert [detector.model_directory for detector in prediction_gate.detectors] == [
        shapes_model,
        review_directory / "models/lesson-1",
    ]


def test_stopped_or_failed_job_leaves_model_unchanged(shapes_model, tmp_path):
    review_directory = write_discovery_directory(tmp_path)
    Review(review_directory).name(1, "lime")
    with run_server(shapes_model, review_directory) as client:
        assert [client.post("/learn").status_code for _ in range(2)] == [202, 409]
        assert client.post("/learn/stop").json()["progress"]["state"] == "idle"
        shutil.rmtree(tmp_path / "images")
        client.post("/learn")
        assert "no usable image" in wait_until(
            lambda: client.get("/learn").json()["progress"]["problem"], TIMEOUT_SECONDS
        )
        assert [model["served"] for model in client.get("/learn").json()["models"]] == [True]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_server_keeps_decisions_and_leaves_no_partial_model(shapes_model, tmp_path):
    review_directory = write_discovery_directory(tmp_path)
    models = review_directory / "models"
    Detector.load(shapes_model, device="cpu")  # compiled here, where PyTorch is already imported
    command = [sys.executable, "-m", "kindof", "serve", "--model", shapes_model, "--review", review_directory]
    with subprocess.Popen(
        [*command, "--port", "0", "--device", "cpu"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            startup_line = next(line for line in server.stderr if line.startswith("Serving"))
            client = create_client(startup_line.split(" at ")[-1].split("/#")[0])
            run_url = f"/review/{client.get('/review').json()['run']}"
            client.post(f"{run_url}/groups/1/name", json={"name": "lime"})
            client.post(f"{run_url}/groups/2/merge", json={"into": 1})
            client.post("/learn")
            wait_until(lambda: (models / ".unfinished").exists(), TIMEOUT_SECONDS)
            client.post(f"{run_url}/groups/3/dismiss")
            saved_groups = client.post(f"{run_url}/tick", json={"crops": [2], "ticked": False}).json()[
                "groups"
            ]
        finally:
            server.kill()
        with FileLock(models / ".lock", timeout=TIMEOUT_SECONDS):  # released when the job exits
            assert not list(models.glob("[!.]*"))

    with run_server(shapes_model, review_directory) as client:
        assert client.get("/review").json()["groups"] == saved_groups
        assert [(group["name"], group["crops"] - group["ticked"]) for group in saved_groups] == [
            ("lime", 1),
            ("dismiss", 0),
        ]
        client.post("/learn")

        def is_job_finished():
            assert post_image(client).status_code == 200
            return client.get("/learn").json()["progress"]["state"] != "running"

        wait_until(is_job_finished, TIMEOUT_SECONDS, poll_interval=0.5)
        status = client.get("/learn").json()
        assert status["progress"]["state"] == "done"
        lime, dismissed = status["report"]["changes"]
        assert (lime["name"], lime["boxes"], lime["before"]) == ("lime", saved_groups[0]["ticked"], 0)
        assert (dismissed["boxes"], dismissed["after"]) == (saved_groups[1]["ticked"], 0)
        green = encode_image(make_shape_images(1, 11, {"green": UNKNOWN_CLASS_COLORS["green"]})[0][0])
        assert post_image(client, green, params={"threshold": 0}).json()["detections"][0]["label"] == "lime"
    assert sorted(path.name for path in models.glob("*") if path.is_dir()) == ["lesson-1"]
    assert len(DataSource(review_directory).splits) == 1  # `learn` can still read the directory


def test_port_in_use_is_reported(client, capsys):
    assert run_command(["serve", "--model", "missing", "--port", str(client.base_url.port)]) == 1
    assert f"cannot listen on 127.0.0.1, port {client.base_url.port}" in capsys.readouterr().err
