"""The ASGI application: the routers, the web page, the middleware and the error handlers."""

import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from kindof.discovery.review import Review, ReviewConflict, ReviewItemNotFound
from kindof.errors import KindofError
from kindof.server.access import PUBLIC_PATHS, AccessPolicy
from kindof.server.audit_review import AuditReview
from kindof.server.job_manager import TrainingJobManager
from kindof.server.middleware import SecurityMiddleware
from kindof.server.model_registry import ModelRegistry
from kindof.server.routes import auditing, learning, predicting, reviewing
from kindof.server.training_job import replace_surrogates
from kindof.server.uploads import UploadLimits, UploadQueue, get_thread_count

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_ERROR_STATUSES: dict[type, int] = {ReviewItemNotFound: 404, ReviewConflict: 409}
mimetypes.add_type("text/javascript", ".js")  # Windows can map it to text/plain, which browsers do not run


def create_app(
    registry: ModelRegistry,
    review: Review | AuditReview | None,
    access_policy: AccessPolicy,
    limits: UploadLimits,
) -> FastAPI:
    """Build the application. The type of `review` selects the review and learn routes, or the audit's."""
    job_manager = TrainingJobManager(registry, review) if isinstance(review, Review) else None

    @asynccontextmanager
    async def stop_job_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        if job_manager:
            job_manager.stop_job()

    app = FastAPI(
        title="kindof",
        summary="Open-world object detection.",
        docs_url=None,  # FastAPI's pages load scripts from a CDN, so the web page has its own API view
        redoc_url=None,
        lifespan=stop_job_on_shutdown,
        responses={"4XX": {"description": "An error, with a one-line message in `detail`."}},
    )
    app.add_middleware(SecurityMiddleware, access_policy=access_policy, max_megabytes=limits.megabytes)
    uploads = UploadQueue(limits, get_thread_count(registry.served.detector))
    has_audit = isinstance(review, AuditReview)
    app.include_router(predicting.create_router(registry, uploads, job_manager is not None, has_audit))
    if isinstance(review, AuditReview):
        app.include_router(auditing.create_router(review))
    elif review and job_manager:
        app.include_router(reviewing.create_router(review, registry.original_spec.taxonomy))
        app.include_router(learning.create_router(job_manager, registry))
    _add_page_routes(app, access_policy)
    for error_type in (KindofError, RequestValidationError, ClientDisconnect, 404):
        app.add_exception_handler(error_type, _handle_error)
    if access_policy.has_token:
        _add_security_scheme(app)
    return app


def _add_security_scheme(app: FastAPI) -> None:
    """Declare the bearer token in the OpenAPI document, which FastAPI caches."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    for path in filter(PUBLIC_PATHS.fullmatch, document["paths"]):
        document["paths"][path]["get"]["security"] = []


def _add_page_routes(app: FastAPI, access_policy: AccessPolicy) -> None:
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def redirect_to_api_view() -> Response:
        return RedirectResponse("./#api")

    @app.post("/sign-in", include_in_schema=False)
    async def sign_in(request: Request) -> Response:
        """Set the session cookie. The middleware has already checked the token."""
        name, value = access_policy.build_cookie(request)
        is_https = request.headers.get("origin", "").startswith("https:")
        response = JSONResponse({})
        response.set_cookie(name, value, httponly=True, samesite="strict", secure=is_https)
        return response


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, KindofError):
        return _build_error_response(_ERROR_STATUSES.get(type(error), 400), str(error))
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        return _build_error_response(422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}")
    if isinstance(error, ClientDisconnect):
        return _build_error_response(400, "the client disconnected")
    return _build_error_response(404, "path not found; only the API, the page and reviewed images are served")


def _build_error_response(status_code: int, message: str) -> Response:
    return JSONResponse({"detail": replace_surrogates(message)}, status_code)
