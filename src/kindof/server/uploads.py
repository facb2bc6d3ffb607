"""Uploaded images: their limits, and the bounded queue in front of the model's threads."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

from fastapi import HTTPException, Request
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from kindof.errors import KindofError
from kindof.inference import Detector
from kindof.portable.image_io import IMAGE_FORMATS
from kindof.portable.prompt_inputs import MAX_PROMPTS

T = TypeVar("T")

MAX_EXAMPLES = 16  # each costs one or two forward passes in every request
_MAX_FIELDS = MAX_PROMPTS + 2 * MAX_EXAMPLES
UPLOAD_TIMEOUT_SECONDS = 60  # frees the queue slot of a stalled client


def get_thread_count(detector: Detector) -> int:
    """Return the concurrency of `detector`, plus one thread that decodes the next image."""
    return detector.lanes + 1


@dataclass(frozen=True)
class UploadLimits:
    megabytes: float = 32
    megapixels: float = 64
    queue: int = 32  # images that are uploading, pending or being processed

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise KindofError(f"--max-{name} must be greater than 0, not {value}")


class UploadQueue:
    def __init__(self, limits: UploadLimits, thread_count: int) -> None:
        self.limits = limits
        self.queued_count = 0
        self._pool = ThreadPoolExecutor(thread_count, "model")
        self._semaphore = asyncio.Semaphore(thread_count)

    async def process_upload(self, request: Request, function: Callable[[UploadFile, FormData], T]) -> T:
        """Return `function(image, form)` for the form of `request` and its `image`, run in a model thread."""
        if self.queued_count >= self.limits.queue:
            message = f"the queue is full ({self.limits.queue} images); retry later"
            raise HTTPException(503, message, {"Retry-After": "1"})
        self.queued_count += 1
        try:
            async with _open_form(request) as (upload, form):
                for _, value in form.multi_items():
                    if isinstance(value, UploadFile):
                        await run_in_threadpool(self._check_image_header, value.file)
                async with self._semaphore:
                    if await request.is_disconnected():
                        raise ClientDisconnect
                    return await asyncio.wrap_future(self._pool.submit(function, upload, form))
        finally:
            self.queued_count -= 1

    def _check_image_header(self, file: BinaryIO) -> None:
        """Check the format and the pixel count of `file` from its header, before it is decoded."""
        error = HTTPException(413, f"the image exceeds the limit of {self.limits.megapixels:g} megapixels")
        try:
            with Image.open(file, formats=IMAGE_FORMATS) as image:
                pixel_count = image.width * image.height
        except Image.DecompressionBombError:
            raise error from None
        except (OSError, ValueError, RuntimeError):  # the AVIF decoder raises RuntimeError
            message = f"not an image in a supported format ({', '.join(IMAGE_FORMATS)})"
            raise HTTPException(415, message) from None
        if pixel_count > self.limits.megapixels * 1e6:
            raise error
        file.seek(0)


@asynccontextmanager
async def _open_form(request: Request) -> AsyncIterator[tuple[UploadFile, FormData]]:
    """Yield the `image` field and the form of `request`. Large files are spooled, and deleted on exit."""
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            form = await request.form(max_fields=_MAX_FIELDS)
    except TimeoutError:
        raise HTTPException(408, f"the upload timed out after {UPLOAD_TIMEOUT_SECONDS} seconds") from None
    try:
        upload = form.get("image")
        if not isinstance(upload, UploadFile) or len(form.getlist("image")) > 1:
            raise HTTPException(400, "send a file as the multipart field 'image', as in curl -F image=@a.jpg")
        if sum(isinstance(value, UploadFile) for _, value in form.multi_items()) > 1 + MAX_EXAMPLES:
            raise HTTPException(400, f"a request can have one 'image' and at most {MAX_EXAMPLES} examples")
        yield upload, form
    finally:
        await form.close()
