"""What the routes of both kinds of review share: client ids, the check of the run id, and previews."""

from collections.abc import Callable
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Response

from kindof.discovery import Review
from kindof.server.audit_review import AuditReview

_MAX_CONCURRENT_DECODES = 2  # each can hold a full-size image in memory

Client = Annotated[
    str | None,
    Header(alias="Kindof-Client", description="Any id. `undo` then reverts only this client's decisions."),
]


def create_run_router(review: Review | AuditReview) -> APIRouter:
    """Return a router under `/{run}`, which rejects a run id other than that of `review`."""

    def check_run_id(run: Annotated[str, Path(description="Identifies the items under review.")]) -> None:
        if run != review.run_id:
            raise HTTPException(409, "the directory under review has been rewritten; reload the page")

    return APIRouter(prefix="/{run}", dependencies=[Depends(check_run_id)])


class PreviewSender:
    """Renders JPEG previews in worker threads, a few at a time."""

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_DECODES)

    async def send_jpeg(self, render: Callable[[], bytes]) -> Response:
        content = await anyio.to_thread.run_sync(render, limiter=self._limiter)
        return Response(content, headers={"Cache-Control": "private, max-age=3600"}, media_type="image/jpeg")
