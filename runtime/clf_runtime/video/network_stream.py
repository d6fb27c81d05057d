"""Network streams and snapshot URLs."""

import time
from collections.abc import Generator
from contextlib import closing, suppress

import cv2

from clf_runtime.errors import DeviceError
from clf_runtime.urls import list_url_encodings
from clf_runtime.video import packet_decoder
from clf_runtime.video.frame_schedule import FrameSchedule
from clf_runtime.video.frames import OPEN_TIMEOUT_SECONDS, Connection, FrameRetriever
from clf_runtime.video.opencv_capture import (
    OPENCV_VERSION,
    get_frame_size,
    open_capture,
    read_capture,
)

_KEYFRAME_TIMEOUT_SECONDS = 30.0
_SNAPSHOT_INTERVAL_SECONDS = 0.2
_MIN_OPENCV_FOR_SIZE_CHANGE = (4, 13)
_NO_STREAM_MESSAGE = "no stream responded; check the host, path, user and password"


def connect_url(url: str, schedule: FrameSchedule) -> Connection:
    *initial_urls, fallback_url = list_url_encodings(url)
    for encoded_url in initial_urls:
        with suppress(DeviceError):
            return (yield from _connect_encoded_url(encoded_url, schedule))
    yield from _connect_encoded_url(fallback_url, schedule)


def _connect_encoded_url(url: str, schedule: FrameSchedule) -> Connection:
    if not url.startswith("https://"):
        return (yield from _read_url(url, schedule))
    from clf_runtime.video.https_relay import start_https_relay

    with start_https_relay(url) as loopback_url:
        yield from _read_url(loopback_url, schedule)


def _read_url(url: str, schedule: FrameSchedule) -> Connection:
    """An HTTP URL that returns a single frame is a snapshot endpoint, and is polled."""
    while True:
        request_time = time.monotonic()
        frame_count = yield from _read_stream(url, schedule, OPEN_TIMEOUT_SECONDS)
        # OpenCV's timeouts are fixed on opening, and only a server that responds gets the long one.
        if frame_count == 0 and time.monotonic() - request_time >= OPEN_TIMEOUT_SECONDS:
            yield None
            yield from _read_stream(url, schedule, _KEYFRAME_TIMEOUT_SECONDS)
        if frame_count != 1 or not url.startswith("http"):
            return
        time.sleep(max(0, request_time + _SNAPSHOT_INTERVAL_SECONDS - time.monotonic()))


def _read_stream(
    url: str, schedule: FrameSchedule, timeout_seconds: float
) -> Generator[FrameRetriever | None, None, int]:
    """Read one connection, and return its frame count."""
    frame_count, yield_time = 0, 0.0
    with closing(_decode_stream(url, schedule, int(timeout_seconds * 1000))) as connection:
        for retrieve in connection:
            # After a read timeout FFmpeg flushes its buffered frames, which are stale by then.
            if frame_count and time.monotonic() - yield_time >= OPEN_TIMEOUT_SECONDS - 0.1:
                break
            frame_count += 1
            yield retrieve
            yield_time = time.monotonic()
    return frame_count


def _decode_stream(url: str, schedule: FrameSchedule, timeout_milliseconds: int) -> Connection:
    parameters = [
        *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_milliseconds),
        *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_milliseconds),
        *(cv2.CAP_PROP_N_THREADS, 1),  # Each decoding thread adds one frame of latency.
    ]
    error_message = _NO_STREAM_MESSAGE
    if url.startswith("rtsps://"):
        error_message += ", and that SSL_CERT_FILE has the camera's certificate"
    has_ffmpeg = cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG)
    if has_ffmpeg and (schedule.can_skip_packets or OPENCV_VERSION < _MIN_OPENCV_FOR_SIZE_CHANGE):
        demuxer = open_capture(url, parameters + packet_decoder.RAW_MODE_PARAMETERS)
        try:
            if not demuxer.isOpened():
                raise DeviceError(error_message)
            if packet_decoder.is_codec_supported(demuxer):
                return (yield from packet_decoder.decode_packets(demuxer, schedule))
        finally:
            demuxer.release()
    capture = open_capture(url, parameters)
    if capture.isOpened() and has_ffmpeg and not any(get_frame_size(capture)):
        capture.release()  # It timed out before a keyframe, and would retrieve only empty frames.
        return
    yield from read_capture(capture, error_message)
