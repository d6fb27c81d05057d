"""The live pipeline: reads every camera and yields results for every view."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

from clf_runtime.classifier import Classifier
from clf_runtime.errors import DeviceError, OptionError
from clf_runtime.images.decode import Size
from clf_runtime.live.camera_state import CameraState
from clf_runtime.live.model_reloader import ModelReloader, watch_model_files
from clf_runtime.live.view import FrameResult, View, check_views
from clf_runtime.prediction import Prediction
from clf_runtime.video.camera_reader import CameraReader, get_camera_key
from clf_runtime.video.modes import parse_camera_mode

_WAIT_TIMEOUT_SECONDS, _CLOSE_TIMEOUT_SECONDS = 0.25, 0.45


def watch(
    views: Iterable[View], *, changes: bool = False, keep_pictures: bool = False
) -> Generator[Prediction, None, None]:
    """Yield predictions for each view's latest frame, and the camera events `lost` and `back`.

    With `changes`, yield only the predictions that change a view's debounced state.
    """
    get_reloader: Callable[[Any], ModelReloader] = cache(partial(ModelReloader, Classifier))
    views = [
        view if view.classifier else replace(view, model=get_reloader(view.model)) for view in views
    ]
    reloaders = (view.model for view in views if isinstance(view.model, ModelReloader))
    with closing(LivePipeline(keep_pictures)) as pipeline:
        pipeline.start(views)
        with watch_model_files(reloaders):
            yield from (result.prediction for result in pipeline if result.is_change or not changes)


class LivePipeline:
    """Opens each camera once. Other threads may call `set_views`, `trigger_view` and `stop`.

    Unless `run_until_stopped`, iteration ends when all cameras have ended, which only stdin does.
    """

    def __init__(self, keep_images: bool, run_until_stopped: bool = False) -> None:
        self._keep_images, self._run_until_stopped = keep_images, run_until_stopped
        self._condition = threading.Condition()
        self._cameras: dict[str, CameraState] = {}
        self._cameras_by_source: dict[object, CameraState] = {}
        self._is_stopped = False

    def start(self, views: Sequence[View]) -> None:
        """Open the cameras and wait for the first frame. Raises `DeviceError` if all fail."""
        self.set_views(views)
        readers = [camera.reader for camera in self._cameras.values()]
        with self._condition:
            while not any(reader.frame_count for reader in readers):
                if all(reader.error_message or reader.has_ended for reader in readers):
                    for reader in readers:
                        reader.pop_latest_frame()  # Raises the exception that ended its thread.
                    raise DeviceError("; ".join(reader.error_message or "" for reader in readers))
                self._condition.wait(_WAIT_TIMEOUT_SECONDS)

    def set_views(self, views: Sequence[View]) -> None:
        check_views(views)
        views_by_camera: dict[str, list[View]] = {}
        for view in views:
            views_by_camera.setdefault(get_camera_key(view.camera), []).append(view)
        modes = {key: _get_shared_mode(group) for key, group in views_by_camera.items()}
        for key, camera_views in views_by_camera.items():
            if key not in self._cameras:
                self._cameras[key] = CameraState(
                    camera_views, modes[key], self._condition, self._keep_images
                )
            camera = self._cameras[key]
            camera.set_views(camera_views)
            self._cameras_by_source |= {view.camera: camera for view in camera_views}

    def get_camera_reader(self, view: View) -> CameraReader:
        return self._cameras_by_source[view.camera].reader

    def trigger_view(self, view: View, request_id: str | None = None) -> Future[Prediction]:
        """Request the prediction of the camera's next frame. A failure has an `error`."""
        return self._cameras_by_source[view.camera].triggers.add_trigger(view, request_id)

    def __iter__(self) -> Iterator[FrameResult]:
        while not self._is_stopped:
            cameras = list(self._cameras.values())
            is_final = not self._run_until_stopped and all(
                camera.reader.has_ended for camera in cameras
            )
            for camera in cameras:
                yield from camera.process_latest_frame(is_final)
                yield from camera.reject_triggers()
            if is_final:
                return
            with self._condition:
                if not any(camera.reader.has_frame for camera in cameras):
                    self._condition.wait(_WAIT_TIMEOUT_SECONDS)

    def stop(self) -> None:
        self._is_stopped = True

    def close(self) -> None:
        self.stop()
        for camera in self._cameras.values():
            camera.reader.stop()
            for trigger in camera.triggers.pop_triggers(math.inf):
                trigger.reject("the process is stopping")
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for camera in self._cameras.values():
            camera.reader.join(max(0, deadline - time.monotonic()))


def _get_shared_mode(views: Sequence[View]) -> Size | None:
    """Return the `camera_mode` of views that share a camera."""
    modes = {parse_camera_mode(view.camera_mode) for view in views if view.camera_mode}
    if len(modes) > 1:
        values = ", ".join(f"{view.name}: {view.camera_mode}" for view in views if view.camera_mode)
        raise OptionError(f"views of one camera need the same camera-mode, got {values}")
    return next(iter(modes), None)
