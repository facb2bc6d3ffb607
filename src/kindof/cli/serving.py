"""`kindof serve`."""

from pathlib import Path


def run_serve(
    *,
    model: str = "coco",
    review: Path | None = None,
    out: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_host: list[str] | None = None,
    max_megabytes: float = 32,
    max_megapixels: float = 64,
    max_queue: int = 32,
    head: str | None = None,
    size: int | None = None,
    device: str | None = None,
    pytorch: bool = False,
    threads: int | None = None,
) -> None:
    """Serve a model over HTTP, with a page to try it, review groups or audits, and learn.

    Args:
        model: coco, voc, a model directory or a Hugging Face id.
        review: A directory from discover or audit, whose groups or findings are to be reviewed.
        out: A directory for the models that the page trains. The default is models, under --review.
        host: The address to listen on. A non-loopback address requires a token.
        port: The port to listen on; 0 selects a free port.
        token: The secret that clients must send. The default is KINDOF_TOKEN, which other users cannot see.
        allow_host: An additional accepted Host header value, such as a proxy's. It can be repeated.
        max_megabytes: The maximum upload size.
        max_megapixels: The maximum image size.
        max_queue: The maximum number of queued images. Further requests get status 503.
        head: The class of the model's custom head, as module:Class.
        size: The input side length in pixels. The default is the model's.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        pytorch: Run in eager PyTorch, without compiling.
        threads: The maximum number of threads for the model. The default is all cores.
    """
    import kindof

    kindof.serve(
        model,
        review=review,
        out=out,
        host=host,
        port=port,
        token=token,
        allow_host=allow_host or (),
        max_megabytes=max_megabytes,
        max_megapixels=max_megapixels,
        max_queue=max_queue,
        head=head,
        size=size,
        device=device,
        compiled=not pytorch,
        threads=threads,
    )
