"""Routes for the views: their status, frames, regions of interest and playback."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from clf_runtime.config.loading import ConfiguredView
from clf_runtime.engine.onnx_model import HEATMAP_OUTPUT
from clf_runtime.images.decode import Pixels
from clf_runtime.images.encode import encode_jpeg
from clf_runtime.images.heatmap import overlay_heatmap, project_heatmap
from clf_runtime.images.resize import FULL_FRAME, Region, create_thumbnail
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.live.view import FrameResult
from clf_runtime.model_store import to_model_id
from clf_runtime.server.state import ServerState
from clf_runtime.video.frames import Frame

_EVENT_POLL_SECONDS = 0.015
_PREVIEW_SIZE = 800
_PREVIEW_TIMEOUT_SECONDS = 1.0
_MIN_ROI_FRACTION = 0.01
_NO_STORE_HEADERS = {"Cache-Control": "no-store"}

RoiOffset = Annotated[float, Query(ge=0, le=1)]
RoiSize = Annotated[float, Query(ge=_MIN_ROI_FRACTION, le=1)]


def create_router(state: ServerState, stop_event: threading.Event) -> APIRouter:
    router, registry = APIRouter(), state.registry

    @router.get("/health")
    async def get_health(response: Response) -> dict[str, Any]:
        """503 while any camera is lost. `model` and `camera` are those of the first view."""
        cameras = {view.name: _describe_camera(state, view) for view in registry.views}
        is_healthy = all(camera["state"] == "live" for camera in cameras.values())
        response.status_code = 200 if is_healthy else 503
        model = registry.get_model(None)
        return {
            "status": "ok" if is_healthy else "degraded",
            "model": model.classifier and model.classifier.model.path.name,
            "model_problem": model.error_message,
            "history_problem": state.history and state.history.error_message,
            "camera": next(iter(cameras.values()), None),
            "views": {name: camera for name, camera in cameras.items() if name},
            "collecting": bool(registry.collect_directories),
        }

    @router.get("/views")
    async def list_views() -> dict[str, Any]:
        """Everything that the web UI shows of each view."""
        return {
            "views": [_describe_view(state, view) for view in registry.views],
            "model": _describe_model(registry.get_model(None)),
            "collecting": not registry.views and bool(registry.collect_directories),
            "has_history": state.history is not None,
            "config": registry.config_path and registry.config_path.name,
            "command": registry.restart_command,
            "has_roi_override": registry.has_roi_override,
        }

    @router.put("/views", status_code=204)
    def put_view(
        x: RoiOffset,
        y: RoiOffset,
        width: RoiSize,
        height: RoiSize,
        name: str = "",
        view: str | None = None,
        is_new: Annotated[bool, Query(alias="new")] = False,
    ) -> None:
        """Update a view, or add a `new` one with its camera and model, and save the config."""
        roi = Region(*(round(fraction, 4) for fraction in (x, y, width, height)))
        if is_new:
            registry.add_view(view, name.strip(), roi)
        else:
            stays_unnamed = not name.strip() and registry.get_view(view).name is None
            registry.update_view(view, None if stays_unnamed else name.strip(), roi)

    @router.delete("/views", status_code=204)
    def remove_view(view: Annotated[str, Query(min_length=1)]) -> None:
        registry.remove_view(view)

    @router.post("/clip", status_code=204)
    async def control_playback(
        view: str | None = None,
        paused: bool | None = None,
        seconds: Annotated[float | None, Query(ge=0, allow_inf_nan=False)] = None,
    ) -> None:
        """Pause or seek a video file that is used as a camera."""
        if (player := state.get_camera_reader(view).player) is None:
            raise HTTPException(409, "this camera is not a video file")
        if paused is not None:
            player.is_paused = paused
        if seconds is not None:
            player.seek(seconds)

    @router.get("/events", response_class=StreamingResponse)
    async def get_events() -> StreamingResponse:
        """Live records as server-sent events. A slow reader skips predictions, but no change."""

        async def generate_events() -> AsyncIterator[str]:
            yield "retry: 1000\n\n"
            with state.status_store.open_subscription() as queue:
                while not stop_event.is_set():
                    if prediction := queue.pop_item():
                        yield f"data: {json.dumps(prediction.to_record())}\n\n"
                    else:
                        await asyncio.sleep(_EVENT_POLL_SECONDS)

        registry.get_view(None)  # Raises if there is no camera.
        return StreamingResponse(generate_events(), 200, _NO_STORE_HEADERS, "text/event-stream")

    @router.post("/trigger")
    async def trigger_view(
        response: Response, view: str | None = None, request_id: str | None = None
    ) -> dict[str, Any]:
        """The record of a frame that arrives after this request. 503 if the camera is lost."""
        future = state.pipeline.trigger_view(registry.get_view(view), request_id)
        prediction = await asyncio.wrap_future(future)
        response.status_code = 503 if prediction.error else 200
        return prediction.to_record()

    @router.get("/frame.jpg", response_class=Response)
    def get_frame(
        view: str | None = None,
        is_full_frame: Annotated[bool, Query(alias="whole")] = False,
        has_heatmap: Annotated[bool, Query(alias="heat")] = False,
    ) -> Response:
        """The view's region of the newest frame, or the `whole` frame.

        With `heat`, the newest classified frame. `X-Frame-Time` is its Unix time of capture.
        """
        result = state.get_live_result(view)
        if result and result.view.scheduled_fps and not has_heatmap:
            frame = state.get_camera_reader(view).capture_preview(_PREVIEW_TIMEOUT_SECONDS)
            result = replace(result, frame=frame or result.frame)
        if result is None or (bgr := result.full_frame_bgr) is None:
            return _build_jpeg_response(None, None)
        region = FULL_FRAME if is_full_frame else result.view.region
        preview = create_thumbnail(region.crop_image(bgr), _PREVIEW_SIZE)[..., ::-1]
        if has_heatmap:
            preview = _draw_heatmaps(state, preview, result, is_full_frame)
        return _build_jpeg_response(preview, result.frame)

    @router.get("/seen.jpg", response_class=Response)
    def get_model_input(view: str | None = None) -> Response:
        """The model's input for the latest frame."""
        if (result := state.get_live_result(view)) is None:
            return _build_jpeg_response(None, None)
        return _build_jpeg_response(result.prediction.pixels, result.frame)

    return router


def _draw_heatmaps(
    state: ServerState, pixels: Pixels, view_result: FrameResult, is_full_frame: bool
) -> Pixels:
    """A full frame gets the heatmaps of all views of its camera."""
    results: list[FrameResult | None] = [view_result]
    if is_full_frame:
        views = [view for view in state.registry.views if view.camera == view_result.view.camera]
        results = [state.get_live_result(view.name) for view in views]
    height, width = pixels.shape[:2]
    combined = np.zeros((height, width), np.float32)
    for result in filter(None, results):
        classifier, coarse_heatmap = result.view.classifier, result.prediction.coarse_heatmap
        if classifier and coarse_heatmap is not None:
            region = result.view.region if is_full_frame else FULL_FRAME
            heatmap = project_heatmap(coarse_heatmap, classifier.spec.input, region, height, width)
            target = region.crop_image(combined)
            np.maximum(target, region.crop_image(heatmap), out=target)
    return overlay_heatmap(pixels, combined)


def _build_jpeg_response(pixels: Pixels | None, frame: Frame | None) -> Response:
    if pixels is None or frame is None:
        raise HTTPException(503, "there is no current frame")
    headers = _NO_STORE_HEADERS | {"X-Frame-Time": f"{frame.timestamp:.3f}"}
    return Response(encode_jpeg(pixels), 200, headers, "image/jpeg")


def _describe_camera(state: ServerState, view: ConfiguredView) -> dict[str, Any]:
    status, source = state.get_status(view.name), state.get_camera_reader(view.name).name
    fps = round(status.fps, 1) if status.camera_state == "live" else 0
    return {"source": source, "state": status.camera_state, "fps": fps}


def _describe_model(reloader: ModelReloader) -> dict[str, Any]:
    model = reloader.classifier.model if reloader.classifier else None
    return {
        "file": model and model.path.name,
        "id": model and (to_model_id(model.spec.checkpoint_sha256) or f"{id(model):x}"),
        "task": model and model.spec.task,
        "has_heatmap": model and HEATMAP_OUTPUT in model.output_names,
        "error": reloader.error_message,
    }


def _describe_view(state: ServerState, view: ConfiguredView) -> dict[str, Any]:
    result, player = state.get_live_result(view.name), state.get_camera_reader(view.name).player
    status, record = state.get_status(view.name), None
    if result and (result.prediction.label or result.prediction.error):
        record = result.prediction.to_record() | {"state": result.prediction.state}
    return {
        "name": view.name,
        "roi": view.roi,
        "camera": _describe_camera(state, view),
        "playback": player
        and {"position": player.position, "duration": player.duration, "paused": player.is_paused},
        "state": status.current_state,
        "record": record,
        "trigger_only": view.trigger_only,
        "state_changes": list(status.state_changes),
        "model": _describe_model(state.registry.get_model(view.name)),
        "collecting": view.collect_directory is not None,
    }
