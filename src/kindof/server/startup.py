"""`serve`: validate the options, bind the port, load the model and run the server."""

import os
import socket
from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from kindof.auditing import AUDIT_FILE
from kindof.discovery import Review
from kindof.errors import KindofError, translate_read_errors
from kindof.server.access import AccessPolicy
from kindof.server.application import create_app
from kindof.server.audit_review import AuditReview
from kindof.server.model_registry import DetectorOptions, ModelRegistry
from kindof.server.uploads import UploadLimits
from kindof.system.filesystem import PathLike
from kindof.system.progress import log

_SHUTDOWN_TIMEOUT_SECONDS = 30


def serve(
    model: PathLike = "coco",
    *,
    review: PathLike | None = None,
    out: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_host: str | Iterable[str] = (),
    max_megabytes: float = UploadLimits.megabytes,
    max_megapixels: float = UploadLimits.megapixels,
    max_queue: int = UploadLimits.queue,
    head: str | None = None,
    size: int | None = None,
    device: str | None = None,
    compiled: bool = True,
    threads: int | None = None,
) -> None:
    """Serve a model and its web page until interrupted.

    Args:
        model, head, size, device, compiled, threads: As in `Detector.load`.
        review: An output directory of `discover` or `audit`, whose groups or findings the page shows.
        out: The directory for models learned from `review`. Defaults to `models` inside `review`.
        host, port: The address to bind. Port 0 selects a free port.
        token: The bearer token, required for remote clients. Defaults to `KINDOF_TOKEN`.
        allow_host: Additional values of the `Host` header to accept.
        max_megabytes, max_megapixels, max_queue: Limits on an upload, an image and pending images.

    Raises:
        KindofError: If an option is invalid, the port is in use or the model cannot be loaded.
    """
    allowed_hosts = [allow_host] if isinstance(allow_host, str) else allow_host
    access_policy = AccessPolicy(host, token or os.environ.get("KINDOF_TOKEN") or None, allowed_hosts)
    limits = UploadLimits(max_megabytes, max_megapixels, max_queue)
    review_state = None if review is None else open_review(review)
    output_directory = _resolve_output_directory(out, review_state)
    with create_listener(host, port) as listener:  # before loading, so that a port in use fails at once
        options = DetectorOptions(size, device, compiled, head, threads)
        registry = ModelRegistry(model, options, output_directory)
        server = create_server(create_app(registry, review_state, access_policy, limits))
        url = get_url(listener) + ("/#review" if review else "")
        log.info("Serving %s at %s (Ctrl-C stops it)", model, url)
        server.run([listener])


def open_review(directory: PathLike) -> Review | AuditReview:
    """Open `directory`, an output of `audit` or `discover`. Raises `KindofError` if it is neither."""
    is_audit = Path(directory, AUDIT_FILE).expanduser().is_file()
    return AuditReview(directory) if is_audit else Review(directory)


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def create_listener(host: str, port: int) -> socket.socket:
    with translate_read_errors(f"cannot listen on {host}, port {port}", OverflowError):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    # Connections inherit this option. Without it, a response's body waits for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _resolve_output_directory(out: PathLike | None, review: Review | AuditReview | None) -> Path | None:
    if not isinstance(review, Review):
        if out is not None:
            raise KindofError("--out stores the models learned from discover's groups; add --review DIR")
        return None
    directory = review.directory / "models" if out is None else Path(out).expanduser().absolute()
    if directory.exists() and not directory.is_dir():
        raise KindofError(f"--out {directory} is a file; expected a directory")
    return directory
