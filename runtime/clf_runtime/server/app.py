"""The ASGI application: routers, the web UI's static files, and error responses."""

import json
import sqlite3
import threading
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from clf_runtime.config.view_registry import ViewNotFoundError
from clf_runtime.errors import ClfError
from clf_runtime.server import inspection
from clf_runtime.server.metrics_collector import MetricsCollector
from clf_runtime.server.routes import (
    dataset_read,
    dataset_write,
    history,
    model,
    predict,
    training,
    views,
)
from clf_runtime.server.state import ServerState
from clf_runtime.server.training_job import TrainingJobRunner
from clf_runtime.server.uploads import receive_body

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_METRICS_MEDIA_TYPE = "text/plain; version=0.0.4"
_STATIC_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII characters, so that it can carry a file name that is not UTF-8."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def create_app(
    state: ServerState,
    job_runner: TrainingJobRunner,
    stop_event: threading.Event,
    metrics: MetricsCollector,
    allows_updates: bool,
) -> FastAPI:
    # FastAPI's documentation pages load scripts from a CDN.
    app = FastAPI(
        title="edgeclf",
        version=version("edgeclf"),
        docs_url=None,
        redoc_url=None,
        default_response_class=AsciiJsonResponse,
    )
    for error_type in (HTTPException, RequestValidationError, ClfError, OSError, sqlite3.Error):
        app.add_exception_handler(error_type, _build_error_response)
    handler = predict.PredictHandler(state)
    app.post("/predict", openapi_extra=predict.OPENAPI_SCHEMA)(handler.predict_uploads)

    @app.post("/inspection")
    async def inspect_upload(
        request: Request, options: inspection.Options, view: str | None = None
    ) -> dict[str, Any]:
        """The image in the body at viewing size, with its prediction."""
        classifier = state.registry.get_model(view).classifier
        with TemporaryDirectory() as directory:
            await receive_body(request, path := Path(directory, "upload"), predict.MAX_BODY_BYTES)
            return await run_in_threadpool(inspection.inspect_image, path, classifier, options)

    @app.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(generate_latest(metrics), media_type=_METRICS_MEDIA_TYPE)

    app.include_router(model.create_router(state, job_runner, allows_updates), prefix="/model")
    app.include_router(history.create_router(state), prefix="/history")
    app.include_router(views.create_router(state, stop_event))
    app.include_router(dataset_write.create_router(state), prefix="/collect")
    app.include_router(dataset_read.create_router(state), prefix="/collect")
    app.include_router(training.create_router(state, job_runner), prefix="/train")
    for file in files(__package__).joinpath("web").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            response = Response(file.read_bytes(), 200, _STATIC_HEADERS, media_type)
            route = "/" if file.name == "index.html" else f"/{file.name}"
            app.router.add_route(route, response, ["GET"], include_in_schema=False)  # type: ignore[arg-type]
    return app


async def _build_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return AsciiJsonResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        details = error.errors()[0]
        return AsciiJsonResponse({"error": f"{details['loc'][-1]}: {details['msg']}"}, 422)
    if isinstance(error, sqlite3.Error):
        return AsciiJsonResponse({"error": f"cannot read the history: {error}"}, 503)
    if isinstance(error, OSError):
        status_code = 404 if isinstance(error, FileNotFoundError) else 507
        return AsciiJsonResponse({"error": error.strerror or str(error)}, status_code)
    status_code = 404 if isinstance(error, ViewNotFoundError) else 400
    return AsciiJsonResponse({"error": str(error)}, status_code)
