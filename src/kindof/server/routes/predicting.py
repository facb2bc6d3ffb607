"""Routes for predictions, image previews, the health check and the model description."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.datastructures import FormData, UploadFile

from kindof.config import Thresholds
from kindof.discovery.review.previews import encode_preview
from kindof.portable.image_io import IMAGE_SUFFIXES, read_image
from kindof.server.model_registry import ModelRegistry
from kindof.server.prompt_form import PROMPT_SCHEMAS, apply_prompts
from kindof.server.uploads import MAX_EXAMPLES, UploadLimits, UploadQueue


class Detection(BaseModel):
    box: tuple[float, float, float, float] = Field(description="Pixel xyxy in the upright image.")
    score: float
    label: str = Field(description="A class if `known`, and otherwise a group or `object`.")
    known: bool
    path: list[str] = Field(description="From the taxonomy's root to the label.")
    prompted: bool = Field(False, description="Present if a prompt gave the label.")
    guess: str | None = Field(None, description="Present if an unknown has a likely noun.")
    profile: dict[str, float] | None = Field(None, description="With `profiles`: the score at each level.")


class Predictions(BaseModel):
    image: str | None = Field(description="The upload's file name.")
    width: int
    height: int
    detections: list[Detection]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    queued: int = Field(description="Images that are uploading, pending or being processed.")


class ModelInfo(BaseModel):
    id: str = Field(description="Also the `Kindof-Model` header of this model's predictions.")
    name: str
    classes: list[str]
    taxonomy: dict[str, list[str]] = Field(description="Each group's direct members.")
    thresholds: Thresholds
    limits: UploadLimits
    image_suffixes: list[str]
    max_examples: int
    prompts: bool = Field(description="Whether the model accepts `text` and `example`.")
    review: bool = Field(description="Whether the groups of `discover` are under review.")
    audit: bool = Field(description="Whether the findings of `audit` are under review.")


_UPLOAD_ERRORS = {
    400: {"description": "No `image` field, a damaged image, or an invalid prompt."},
    408: {"description": "The upload timed out."},
    413: {"description": "Too many bytes or pixels."},
    415: {"description": "Not an image."},
    503: {"description": "The queue is full."},
}


def _describe_upload(**field_schemas: Any) -> dict[str, Any]:
    """Return a route's OpenAPI options. FastAPI would read a file parameter before the queue rejects it."""
    image_schema = {"type": "string", "format": "binary", "description": "The image file."}
    schema = {"type": "object", "required": ["image"], "properties": {"image": image_schema} | field_schemas}
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    return {"openapi_extra": {"requestBody": body}, "responses": _UPLOAD_ERRORS}


def create_router(
    registry: ModelRegistry, uploads: UploadQueue, has_review: bool, has_audit: bool
) -> APIRouter:
    router = APIRouter(tags=["Predict"])

    @router.post("/predict", response_model=Predictions, **_describe_upload(**PROMPT_SCHEMAS))
    async def predict_image(
        request: Request,
        threshold: Annotated[
            float | None,
            Query(ge=0, le=1, description="The minimum score. Defaults to the model's thresholds."),
        ] = None,
        profiles: Annotated[bool, Query(description="Add each detection's score at each level.")] = False,
    ) -> Response:
        """Detect known and unknown objects in one image."""

        def detect_objects(image: UploadFile, form: FormData) -> Response:
            served = registry.served
            detections = apply_prompts(served.detector, form).predict(image.file.read(), threshold=threshold)
            content = replace(detections, image=image.filename).to_dict(profiles)
            return JSONResponse(content, headers={"Kindof-Model": served.id})

        return await uploads.process_upload(request, detect_objects)

    @router.get("/health")
    async def get_health() -> Health:
        """Return the queue length, also while the model is busy. Requires no token."""
        return Health(queued=uploads.queued_count)

    @router.get("/model")
    async def get_model() -> ModelInfo:
        """Return the classes, taxonomy and thresholds of the served model."""
        served = registry.served
        detector = served.detector
        return ModelInfo(
            id=served.id,
            name=registry.get_name(served.number),
            classes=detector.classes,
            taxonomy=detector.taxonomy.groups,
            thresholds=detector.spec.thresholds,
            limits=uploads.limits,
            image_suffixes=sorted(IMAGE_SUFFIXES),
            max_examples=MAX_EXAMPLES,
            prompts=detector.supports_prompts,
            review=has_review,
            audit=has_audit,
        )

    @router.post("/preview", response_class=Response, **_describe_upload())
    async def preview_image(request: Request) -> Response:
        """Return the uploaded image as a JPEG, with its EXIF orientation applied."""
        jpeg = await uploads.process_upload(
            request, lambda image, _: encode_preview(read_image(image.file.read()))
        )
        return Response(jpeg, media_type="image/jpeg")

    return router
