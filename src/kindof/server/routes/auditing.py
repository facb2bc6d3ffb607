"""Routes for an `AuditReview`. Images are requested by finding id, so no request contains a file path."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Body, Query, Response
from pydantic import BaseModel, Field

from kindof.auditing import Finding, ImageLabels
from kindof.discovery.review import ReviewConflict
from kindof.discovery.review.decisions import Crop
from kindof.discovery.review.previews import render_crop_preview, render_image_preview
from kindof.results.drawing import Box
from kindof.server.audit_review import AuditReview, FindingDecision, FindingState
from kindof.server.routes.review_common import Client, PreviewSender, create_run_router
from kindof.server.training_job import replace_surrogates

_MAX_PAGE_SIZE = 200


class AuditStatus(BaseModel):
    run: str = Field(description="Part of the other URLs, so that a stale page cannot decide new findings.")
    finding_count: int
    classes: list[str]
    decisions: list[FindingDecision]
    undo: str | None = Field(description="The decision that `undo` would revert.")
    undo_item: int | None = Field(description="The id of its finding.")


class FindingDetails(BaseModel):
    finding: Finding
    labels: ImageLabels = Field(description="The image's size, and its labels as audited.")


class CorrectedDataset(BaseModel):
    directory: str


def create_router(review: AuditReview) -> APIRouter:
    router = APIRouter(prefix="/audit", tags=["Audit"])
    run_router = create_run_router(review)
    previews = PreviewSender()

    @router.get("")
    def get_audit_status(client: Client = None) -> AuditStatus:
        """Return the decisions. Each decision also returns this, after it is saved."""
        with review.lock(client):
            change = review.find_latest_change()
            return AuditStatus(
                run=review.run_id,
                finding_count=len(review.findings),
                classes=list(review.info.class_ids),
                decisions=review.decisions,
                undo=change.description if change else None,
                undo_item=change.item if change else None,
            )

    @run_router.get("/findings")
    def list_findings(offset: Annotated[int, Query(ge=0)] = 0) -> list[FindingDetails]:
        """Return up to 200 findings from index `offset`, the likeliest first."""
        return [
            FindingDetails(
                finding=replace(finding, image=(image := replace_surrogates(finding.image))),
                labels=replace(review.get_labels(finding), image=image),
            )
            for finding in review.findings[offset : offset + _MAX_PAGE_SIZE]
        ]

    @run_router.post("/findings/{finding:int}")
    def decide_finding(
        finding: int,
        state: Annotated[FindingState, Body()],
        box: Annotated[Box | None, Body(description="Pixel xyxy that replace the finding's.")] = None,
        label: Annotated[str | None, Body(description="Required to accept an `unknown` finding.")] = None,
        expected: Annotated[FindingState | None, Query(description="409 unless this is its state.")] = None,
        client: Client = None,
    ) -> AuditStatus:
        """Accept, reject or reopen a finding."""
        with review.lock(client):
            if expected not in (None, actual := review.get_state(finding)):
                raise ReviewConflict(f"finding {finding} has changed, and is now {actual}")
            review.decide(finding, state, box, label)
            return get_audit_status()

    @run_router.post("/undo")
    def undo_finding_decision(client: Client = None) -> AuditStatus:
        """Revert the latest decision."""
        with review.lock(client):
            review.undo()
            return get_audit_status()

    @run_router.post("/write")
    def write_corrected_dataset() -> CorrectedDataset:
        """Write the data set with only the accepted findings applied."""
        return CorrectedDataset(directory=replace_surrogates(str(review.write_dataset())))

    @run_router.get("/findings/{finding:int}/crop", response_class=Response)
    async def get_finding_crop(finding: int) -> Response:
        """Return a finding's box as a JPEG."""

        def render_crop() -> bytes:
            item = review.get_finding(finding)
            crop = Crop(item.id, review.get_image(item), item.box, is_selected=True)
            return render_crop_preview(review.info.image_directory, crop)

        return await previews.send_jpeg(render_crop)

    @run_router.get("/findings/{finding:int}/image", response_class=Response)
    async def get_finding_image(finding: int) -> Response:
        """Return a finding's image as a JPEG."""

        def render_image() -> bytes:
            image = review.get_image(review.get_finding(finding))
            return render_image_preview(review.info.image_directory, image)

        return await previews.send_jpeg(render_image)

    router.include_router(run_router)
    return router
