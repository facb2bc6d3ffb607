import base64
import logging
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from support.videos import (
    RedBoxDetector,
    decode_video,
    list_events,
    make_frame_image,
    read_json_lines,
    write_video,
)

import kindof
from kindof import KindofError
from kindof.data import find_images, parse_live_source
from kindof.video import reader


class RtspServer(threading.Thread):
    """A loopback RTSP server for `me:s3cret`. It sends 40 frames at once, then disconnects or stalls."""

    def __init__(self, directory, should_stall=False, tls_context=None):
        super().__init__(daemon=True)
        self.video = write_video(
            directory / "sent.h264", [make_frame_image()] * 40, setup=self.disable_b_frames
        )
        self.should_stall = should_stall
        self.finished = threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        if tls_context:
            self.listener = tls_context.wrap_socket(self.listener, server_side=True)
        scheme = "rtsps" if tls_context else "rtsp"
        self.redacted_url = f"{scheme}://127.0.0.1:{self.listener.getsockname()[1]}"
        self.url = self.redacted_url.replace("//", "//me:s3cret@") + "/s3cret?key=s3cret"
        self.start()

    @staticmethod
    def disable_b_frames(stream):
        stream.codec_context.max_b_frames = 0

    def run(self):
        with suppress(OSError), self.listener, self.listener.accept()[0] as client:
            while request := client.recv(4096).decode(errors="ignore"):
                if "CSeq" in request:
                    client.sendall(self.build_response(request))
                if request.startswith("PLAY"):
                    client.sendall(b"".join(self.build_rtp_packets()))
                    if not self.should_stall:
                        client.shutdown(socket.SHUT_WR)
        self.finished.set()

    def build_response(self, request):
        status = "200 OK"
        header = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
        body = ""
        if base64.b64encode(b"me:s3cret").decode() not in request:
            status = "401 Unauthorized"
            header = 'WWW-Authenticate: Basic realm="door"'
        elif request.startswith("DESCRIBE"):
            body = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
        sequence = request.split("CSeq: ")[1].split()[0]
        lines = f"RTSP/1.0 {status}", f"CSeq: {sequence}", header, f"Content-Length: {len(body)}", "", body
        return "\r\n".join(lines).encode()

    def build_rtp_packets(self):
        timestamp = 9000
        for sequence, nal_unit in enumerate(self.video.read_bytes().split(b"\0\0\1")[1:]):
            is_slice = nal_unit[0] & 31 in (1, 5)
            marker_bit = 128 if is_slice else 0
            packet = struct.pack("!BBHII", 128, 96 | marker_bit, sequence, timestamp, 1) + nal_unit
            yield struct.pack("!cBH", b"$", 0, len(packet)) + packet
            if is_slice:
                timestamp += 9000


def test_slow_model_receives_the_latest_frame(tmp_path):
    server = RtspServer(tmp_path)
    detector = RedBoxDetector(lambda _: server.finished.wait(30))  # blocks until the stream has been read
    *frames, final_events = kindof.track(server.url, model=detector, appear_after=0)
    assert len(frames) <= 2
    assert (frames[-1].frame, frames[-1].time) == (39, pytest.approx(3.9))
    assert (frames[-1].image, frames[-1][0].box) == (server.redacted_url, (8, 8, 32, 24))
    assert frames[-1].to_dict()["utc"].endswith("+00:00")
    assert final_events.frame is None
    assert [event.event for event in final_events.events] == ["left"]


def test_stalled_stream_times_out_without_leaking_the_password(run_predict, tmp_path, caplog):
    server = RtspServer(tmp_path, should_stall=True)
    with caplog.at_level(logging.DEBUG):
        exit_code, stdout, stderr = run_predict(f"{server.url} --out out --timeout 2 --appear-after 0")
    lines = read_json_lines("out/predictions.jsonl")
    (annotated_path,) = Path("out").glob("rtsp-127-0-0-1-*.mp4")
    assert exit_code == 1
    assert "s3cret" not in annotated_path.name
    assert f"{server.redacted_url}: no frame received for 2 s" in stderr
    assert "unknown animal #1 appeared" in stderr
    assert [event[1] for event in list_events(lines)] == ["appeared", "left"]
    assert len(decode_video(annotated_path)) == len(lines) - 1
    assert "s3cret" not in stdout + stderr + caplog.text + str(lines) + annotated_path.read_text("latin-1")


def test_wrong_password_is_not_in_the_traceback(tmp_path):
    url = RtspServer(tmp_path).url.replace("s3cret", "wr0ng")
    with pytest.raises(KindofError, match=r"401.*check the address, the user and the password") as raised:
        next(kindof.track(url, model=RedBoxDetector()))
    assert "wr0ng" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
@pytest.mark.parametrize(
    ("subject", "environment", "is_trusted"),
    [
        ("127.0.0.1", {}, False),
        ("127.0.0.1", {"CERTIFICATE": "camera.pem"}, True),
        ("127.0.0.1", {"CERTIFICATE": "other.pem"}, False),
        ("camera.invalid", {"CERTIFICATE": "camera.pem"}, False),
        ("camera.invalid", {"CERTIFICATE": "camera.pem", "HOST_NAME": "camera.invalid"}, True),
    ],
)
def test_self_signed_certificate_is_trusted_on_request(
    tmp_path, monkeypatch, subject, environment, is_trusted
):
    monkeypatch.chdir(tmp_path)
    for name in "camera", "other":
        command = f"openssl req -x509 -newkey ed25519 -nodes -keyout {name}.key -out {name}.pem"
        alternative_name = f"IP:{subject}" if subject[0].isdigit() else f"DNS:{subject}"
        command += f" -subj /CN={subject} -addext subjectAltName={alternative_name}"
        subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("camera.pem", "camera.key")
    for name, value in environment.items():
        monkeypatch.setenv(f"KINDOF_RTSPS_{name}", value)
    frames = kindof.track(
        RtspServer(tmp_path, tls_context=context).url, model=RedBoxDetector(), appear_after=0
    )
    if is_trusted:
        assert next(frames)[0].box == (8, 8, 32, 24)
        with pytest.raises(KindofError, match="the stream was interrupted"):  # it ends with no close_notify
            list(frames)
    else:
        with pytest.raises(KindofError, match="set KINDOF_RTSPS_CERTIFICATE"):
            next(frames)


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("rtsp://me:p@secret@cam.invalid:554/a/1", "rtsp://cam.invalid:554"),
        ("rtsps://[::1]:7441/secret?enableSrtp", "rtsps://[::1]:7441"),
        ("RTSPS://cam.invalid?token=secret", "RTSPS://cam.invalid"),
        ("rtsp://cam.invalid/user=me&password=secret&channel=1", "rtsp://cam.invalid"),
        ("rtsp://me:p@secret/w#rd?@cam.invalid:554/a/1", "rtsp://..."),
        ("rtsp://cam.invalid/top@secret", "rtsp://..."),
        ("rtsp://me:secret/a", "rtsp://..."),
        ("rtsp://cam.invalid/a?password=top@secret", "rtsp://..."),
    ],
)
def test_stream_name_is_redacted(url, expected_name):
    source = parse_live_source(url)
    assert str(source) == expected_name
    assert "secret" not in repr(source)
    with pytest.raises(KindofError) as raised:
        find_images(url)
    assert str(raised.value).startswith(f"{expected_name}: only `kindof predict`")


@pytest.mark.parametrize(
    ("platform", "source", "expected_call"),
    [
        ("linux", "camera:1", ("/dev/video1", "v4l2")),
        ("linux", "/dev/video2", ("/dev/video2", "v4l2")),
        ("darwin", "camera:0", ("0:none", "avfoundation")),
        ("win32", "camera:USB Camera", ("video=USB Camera", "dshow")),
    ],
)
def test_camera_is_opened_with_the_platform_driver(walk_video, monkeypatch, platform, source, expected_call):
    calls = []
    original_open = av.open

    def open_mock_camera(device, format, **_):
        calls.append((device, format))
        return original_open(walk_video)

    monkeypatch.setattr(reader, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(av, "open", open_mock_camera)
    frames = list(kindof.track(source, model=RedBoxDetector(), appear_after=9))
    assert calls == [expected_call]
    assert frames[-1].frame == 19
