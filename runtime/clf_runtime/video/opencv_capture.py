"""OpenCV captures, and USB cameras."""

import logging
import sys
import time
from functools import partial
from itertools import count

import cv2
import numpy as np

from clf_runtime.errors import DeviceError
from clf_runtime.images.decode import Pixels, Size
from clf_runtime.video.frames import Connection
from clf_runtime.video.modes import ModeRequest, format_size, log_mode_once, select_sufficient_size

logger = logging.getLogger("edgeclf")

OPENCV_VERSION = tuple(map(int, cv2.__version__.split(".")[:2]))

# One aspect ratio, so that the field of view is the same for every region of interest.
_COMMON_SIZES = ((1280, 720), (1920, 1080), (3840, 2160))
_PERMISSION_TIMEOUT_SECONDS, _PERMISSION_POLL_SECONDS = 30, 0.5


def retrieve_frame(capture: cv2.VideoCapture) -> Pixels | None:
    is_retrieved, pixels = capture.retrieve()
    return np.asarray(pixels, np.uint8) if is_retrieved else None


def get_frame_size(capture: cv2.VideoCapture) -> Size:
    return int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))


def open_capture(source: str, parameters: list[int]) -> cv2.VideoCapture:
    """OpenCV's wheels for Intel Macs lack FFmpeg, and the native backend takes no `parameters`."""
    if cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG):
        return cv2.VideoCapture(source, cv2.CAP_FFMPEG, parameters)
    return cv2.VideoCapture(source)


def connect_device(device: int | str, size: Size | None, fourcc: bytes | None = None) -> Connection:
    """Without `fourcc`, the backend selects the mode that is closest to `size`."""
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY)
    if fourcc:
        capture.set(cv2.CAP_PROP_FOURCC, int.from_bytes(fourcc, "little"))
    if size:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
    if not fourcc and capture.isOpened():
        log_mode_once(str(device), format_size(get_frame_size(capture)))
    yield from read_capture(capture, "it is missing, in use by another program, or not permitted")


def connect_camera_index(camera_index: int, request: ModeRequest) -> Connection:
    """For macOS and Windows, where OpenCV cannot list a camera's modes."""
    size = request.exact_size or select_sufficient_size(_COMMON_SIZES, request.min_size)
    return connect_device(camera_index, size)


def wait_for_macos_permission(camera_index: int) -> None:
    """Only the main thread may ask for it, and OpenCV fails to open while the dialog is shown."""
    deadline = time.monotonic() + _PERMISSION_TIMEOUT_SECONDS
    for attempt_index in count():
        capture = cv2.VideoCapture(camera_index)
        is_opened = capture.isOpened()
        capture.release()
        if is_opened or time.monotonic() >= deadline:
            return
        if attempt_index == 0:
            logger.warning(
                "camera %d: waiting up to %d s for permission; allow it in the dialog, or in "
                "System Settings > Privacy & Security > Camera",
                *(camera_index, _PERMISSION_TIMEOUT_SECONDS),
            )
        time.sleep(_PERMISSION_POLL_SECONDS)


def read_capture(capture: cv2.VideoCapture, open_error_message: str) -> Connection:
    try:
        if not capture.isOpened():
            raise DeviceError(open_error_message)
        while capture.grab():
            yield partial(retrieve_frame, capture)
    finally:
        capture.release()
