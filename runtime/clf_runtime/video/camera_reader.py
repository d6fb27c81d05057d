"""A thread that reads one camera, keeps its latest frame and reconnects indefinitely."""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2

from clf_runtime.errors import DeviceError
from clf_runtime.file_io import PathLike
from clf_runtime.images.decode import Size
from clf_runtime.images.discovery import is_video
from clf_runtime.parallel import DeferredError
from clf_runtime.urls import redact_url
from clf_runtime.video import csi, mjpeg, network_stream, opencv_capture, v4l2
from clf_runtime.video.file_player import VideoPlayer
from clf_runtime.video.frame_schedule import FrameSchedule
from clf_runtime.video.frames import STALL_TIMEOUT_SECONDS, Connection, Frame, FrameRetriever
from clf_runtime.video.modes import ModeRequest

logger = logging.getLogger("edgeclf")

RECONNECT_DELAY_SECONDS = 0.5

_STDIN = "-"
_CSI_CAMERA = re.compile(r"csi(?::([0-9]+))?", re.IGNORECASE)
_NO_FRAME_MESSAGE = "no frame received (is another program using it? for a CSI camera, use csi:0)"
_NO_STREAM_FRAME_MESSAGE = "the stream opened, but sent no decodable frame"


def get_camera_key(camera: int | PathLike) -> str:
    """Return a canonical key, which is equal for all spellings of one camera."""
    text = str(camera).strip()
    if text == _STDIN or "://" in text:
        return text
    if match := _CSI_CAMERA.fullmatch(text):
        return f"csi:{int(match[1] or 0)}"
    if text.isdecimal():
        return f"/dev/video{int(text)}" if sys.platform == "linux" else str(int(text))
    if is_video(text) or text.startswith("/dev/"):
        return str(Path(text).resolve())
    raise DeviceError(
        f"cannot open camera {redact_url(text)}: "
        "camera must be an index, a device path, a URL, csi:N, a video file, or - for stdin"
    )


class CameraReader:
    """`condition` guards the reader's state, and is notified of every frame and failure."""

    def __init__(
        self,
        camera: int | PathLike,
        mode_request: ModeRequest,
        fps: float | None,
        condition: threading.Condition,
    ) -> None:
        self._camera, self._key = str(camera).strip(), get_camera_key(camera)
        redacted = redact_url(self._camera)
        self.name = redacted if "://" in self._camera else f"camera {redacted}"
        self.player = VideoPlayer(Path(self._camera)) if is_video(self._camera) else None
        self.fps, self.schedule, self._mode_request = fps, FrameSchedule(fps), mode_request
        is_device = self._key.startswith(("/dev/", "csi:")) or self._key.isdecimal()
        self._has_modes = is_device and not self.player
        if mode_request.exact_size and not self._has_modes:
            logger.warning("%s: --camera-mode applies only to USB and CSI cameras", self.name)
        self.frame_count = 0
        self.error_message: str | None = None
        """Why the most recent connection failed."""
        self.has_ended = False
        self.is_frame_requested = False
        """While true, frames bypass the rate limit."""
        self._condition, self._stop_event = condition, threading.Event()
        self.latest_frame: Frame | None = None
        self._preview_frame: Frame | None = None
        self._is_preview_requested = False
        self._last_frame_time, self._has_failed = float("-inf"), False
        self._failure = DeferredError()
        if sys.platform == "darwin" and self._key.isdecimal():
            opencv_capture.wait_for_macos_permission(int(self._key))
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    @property
    def has_frame(self) -> bool:
        return self.latest_frame is not None

    @property
    def frame_age_seconds(self) -> float:
        """Infinite before the first frame."""
        return time.monotonic() - self._last_frame_time

    @property
    def is_lost(self) -> bool:
        is_stalled = self._has_failed or self.frame_age_seconds >= STALL_TIMEOUT_SECONDS
        return is_stalled and bool(self.frame_count or self.error_message)

    def pop_latest_frame(self) -> Frame | None:
        """If no frame is pending, raises the exception that ended the thread, if any."""
        with self._condition:
            frame, self.latest_frame = self.latest_frame, None
        if frame is None:
            self._failure.raise_if_set()
        return frame

    def capture_preview(self, timeout_seconds: float) -> Frame | None:
        """Wait for the next frame, even if the rate limit skips it. Return None on timeout."""
        with self._condition:
            previous_frame, self._is_preview_requested = self._preview_frame, True
            is_captured = self._condition.wait_for(
                lambda: self._preview_frame is not previous_frame, timeout_seconds
            )
            return self._preview_frame if is_captured else None

    def request_frame_size(self, min_frame_size: Size) -> None:
        """Reopen a USB or CSI camera if `min_frame_size` exceeds the size requested so far."""
        if self._has_modes:
            width, height = self._mode_request.min_size
            min_size = max(width, min_frame_size[0]), max(height, min_frame_size[1])
            self._mode_request = self._mode_request._replace(min_size=min_size)

    def stop(self) -> None:
        self._stop_event.set()

    def join(self, timeout_seconds: float) -> None:
        if not sys.is_finalizing():  # A `watch` generator that is left open closes only then.
            self._thread.join(timeout_seconds)

    def _run_thread(self) -> None:
        with self._failure:
            self._read_until_stopped()
        with self._condition:
            self.has_ended = True
            self._condition.notify_all()

    def _read_until_stopped(self) -> None:
        connect, request = None, self._mode_request
        while not self._stop_event.is_set():
            message = "no JPEG received on stdin" if self._key == _STDIN else _NO_FRAME_MESSAGE
            if "://" in self._key:
                message = _NO_STREAM_FRAME_MESSAGE
            try:
                connect = connect or self._create_connector(request)
                self._read_frames(connect(), request)
            except (DeviceError, OSError, cv2.error) as error:
                message = str(error)
            if request != self._mode_request:  # Closed to change the mode, not by a failure.
                connect, request = None, self._mode_request
                continue
            with self._condition:
                self.error_message = f"cannot open {self.name}: {message}"
                if self._key == _STDIN:
                    return
                self._has_failed = True
                self._condition.notify_all()
            self._stop_event.wait(RECONNECT_DELAY_SECONDS)

    def _read_frames(self, connection: Connection, request: ModeRequest) -> None:
        with closing(connection):
            for retrieve in connection:
                if self._stop_event.is_set() or request != self._mode_request:
                    return
                if retrieve is not None:
                    self._publish_frame(retrieve)

    def _publish_frame(self, retrieve: FrameRetriever) -> None:
        now, timestamp = time.monotonic(), time.time()
        is_due = self.schedule.try_acquire(now)
        is_needed = is_due or self.is_frame_requested
        image = retrieve() if is_needed or self._is_preview_requested else None
        with self._condition:
            if image is not None:
                dropped_frame = self.latest_frame
                frame = Frame(
                    self.name,
                    image,
                    self.frame_count,
                    timestamp,
                    is_lagging=self.has_frame,
                    monotonic_time=now,
                    is_scheduled=is_due or bool(dropped_frame and dropped_frame.is_scheduled),
                )
                if is_needed:
                    self.latest_frame = frame
                if self._is_preview_requested:
                    self._preview_frame, self._is_preview_requested = frame, False
                self._condition.notify_all()
            self.frame_count += 1
            self._last_frame_time, self._has_failed = now, False

    def _create_connector(self, request: ModeRequest) -> Callable[[], Connection]:
        if self.player:
            return self.player.connect
        if self._key == _STDIN:
            return mjpeg.connect_stdin
        if "://" in self._key:
            return partial(network_stream.connect_url, self._key, self.schedule)
        if self._key.startswith("csi:"):
            camera_index = int(self._key.removeprefix("csi:"))
            return partial(mjpeg.connect_program, csi.probe_camera(camera_index, request))
        if self._key.isdecimal():
            return partial(opencv_capture.connect_camera_index, int(self._key), request)
        # A /dev/v4l symlink stays unresolved, because it follows the camera to a new device index.
        device_path = Path(self._key if self._camera.isdecimal() else self._camera)
        return v4l2.V4l2Camera(device_path, request).connect
