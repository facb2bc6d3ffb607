"""Routes for a `Review`. Images are requested by id, so no request contains a file path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Body, Query, Response
from pydantic import BaseModel, Field

from kindof.discovery.outputs import IMAGES_DIRECTORY
from kindof.discovery.review import Review, ReviewConflict
from kindof.discovery.review.decisions import GroupState, ReviewedGroup, compute_crops_digest
from kindof.discovery.review.previews import render_crop_preview, render_image_preview
from kindof.results.drawing import Box
from kindof.server.routes.review_common import Client, PreviewSender, create_run_router
from kindof.server.training_job import AliasedModel, replace_surrogates
from kindof.taxonomy import Taxonomy, normalize_name

_PREVIEW_CROP_COUNT = 3

ExpectedName = Annotated[
    str | None, Query(description="409 unless the group has this name, which is empty if it is open.")
]


class Group(AliasedModel):
    category_ids: Annotated[
        list[int],
        Field(alias="parts", description="The numbers of the merged groups. Any of them identifies it."),
    ]
    name: str
    state: GroupState
    kind: str
    suggested_name: str | None
    digest: str = Field(description="Changes whenever its crops do.")
    crops: int
    ticked: int
    preview_crop_ids: Annotated[list[int], Field(alias="cover", description="The ids of its first crops.")]


class Groups(BaseModel):
    run: str = Field(description="Part of the other URLs, so that a stale page cannot mislabel new groups.")
    groups: list[Group]
    can_undo: bool
    undo: str | None = Field(description="The decision that `undo` would revert.")
    undo_item: int | None = Field(description="The number of its group.")


class Crop(AliasedModel):
    id: int
    ticked: bool
    box: Box
    image_id: Annotated[int, Field(alias="photograph")]
    file: str
    width: int
    height: int


def create_router(review: Review, taxonomy: Taxonomy) -> APIRouter:
    router = APIRouter(prefix="/review", tags=["Review"])
    run_router = create_run_router(review)
    previews = PreviewSender()

    @contextmanager
    def lock_group(number: int, expected: str | None, client: str | None) -> Iterator[None]:
        with review.lock(client):
            group = review.get_group(number)
            name = "" if group.state == "open" else group.name
            if expected is not None and normalize_name(expected) != normalize_name(name):
                state = f"named '{name}'" if group.state == "named" else group.state
                raise ReviewConflict(f"group {number} has changed, and is now {state}")
            yield

    @router.get("")
    def list_groups(client: Client = None) -> Groups:
        """Return the groups and their states. Each decision also returns this, after it is saved."""
        with review.lock(client):
            change = review.find_latest_change()
            return Groups(
                run=review.run_id,
                groups=[_summarize_group(group) for group in review.groups],
                can_undo=change is not None,
                undo=change.description if change else None,
                undo_item=change.item if change else None,
            )

    @run_router.get("/groups/{group:int}")
    def list_crops(group: int) -> list[Crop]:
        """Return a group's crops, the most typical first."""
        return [
            Crop(
                id=crop_id,
                ticked=is_selected,
                box=box,
                image_id=image.id,
                file=replace_surrogates(image.file_name.removeprefix(f"{IMAGES_DIRECTORY}/")),
                width=image.width,
                height=image.height,
            )
            for crop_id, image, box, is_selected in review.get_group(group).crops
        ]

    @run_router.post("/groups/{group:int}/name")
    def name_group(
        group: int,
        name: Annotated[str, Body(embed=True)],
        expected: ExpectedName = None,
        client: Client = None,
    ) -> Groups:
        """Name a group. Groups with the same name are merged."""
        with lock_group(group, expected, client):
            review.name(group, name, taxonomy)
            return list_groups()

    @run_router.post("/groups/{group:int}/merge")
    def merge_group(
        group: int,
        into: Annotated[int, Body(embed=True)],
        expected: ExpectedName = None,
        expected_into: ExpectedName = None,
        client: Client = None,
    ) -> Groups:
        """Merge a group into another. If only one has a class name, that is kept."""
        with lock_group(group, expected, client), lock_group(into, expected_into, client):
            review.merge(group, into)
            return list_groups()

    @run_router.post("/groups/{group:int}/dismiss")
    def dismiss_group(group: int, expected: ExpectedName = None, client: Client = None) -> Groups:
        """Mark a group as objects that the model must not report."""
        with lock_group(group, expected, client):
            review.dismiss(group)
            return list_groups()

    @run_router.post("/groups/{group:int}/reopen")
    def reopen_group(group: int, expected: ExpectedName = None, client: Client = None) -> Groups:
        """Revert a group's dismissal or, if it is not dismissed, its name and merges."""
        with lock_group(group, expected, client):
            review.reopen(group)
            return list_groups()

    @run_router.post("/tick")
    def select_crops(
        crops: Annotated[list[int], Body()], ticked: Annotated[bool, Body()], client: Client = None
    ) -> Groups:
        """Select or exclude crops. Only selected crops are learned."""
        with review.lock(client):
            review.tick(crops, ticked)
            return list_groups()

    @run_router.post("/crops/{crop:int}/box")
    def redraw_crop(crop: int, box: Annotated[Box, Body(embed=True)], client: Client = None) -> Groups:
        """Replace a crop's box, in pixel xyxy."""
        with review.lock(client):
            review.redraw(crop, box)
            return list_groups()

    @run_router.post("/undo")
    def undo_decision(client: Client = None) -> Groups:
        """Revert the latest decision."""
        with review.lock(client):
            review.undo()
            return list_groups()

    @run_router.get("/crops/{crop:int}", response_class=Response)
    async def get_crop_preview(crop: int) -> Response:
        """Return a crop as a JPEG. It is cached, so add a query string that changes with its box."""
        return await previews.send_jpeg(lambda: render_crop_preview(review.directory, review.get_crop(crop)))

    @run_router.get("/photographs/{photograph:int}", response_class=Response)
    async def get_image_preview(photograph: int) -> Response:
        """Return a crop's source image as a JPEG."""
        return await previews.send_jpeg(
            lambda: render_image_preview(review.directory, review.get_image(photograph))
        )

    router.include_router(run_router)
    return router


def _summarize_group(group: ReviewedGroup) -> Group:
    return Group(
        category_ids=group.category_ids,
        name=group.name,
        state=group.state,
        kind=group.kind,
        suggested_name=group.suggested_name,
        digest=compute_crops_digest(group.crops),
        crops=len(group.crops),
        ticked=len(group.selected_crops),
        preview_crop_ids=[crop.id for crop in (group.selected_crops or group.crops)[:_PREVIEW_CROP_COUNT]],
    )
