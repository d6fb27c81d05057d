import fcntl
import struct
import sys
from pathlib import Path

import cv2
import pytest

from clf_runtime import View
from clf_runtime.errors import DeviceError, OptionError
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.video import modes, opencv_capture, v4l2
from clf_runtime.video.modes import ModeRequest, parse_camera_mode

# The highest frame rate of each size in `v4l2-ctl --list-formats-ext`. The default is 30.
C920_SMALL = """640x480 160x90 160x120 176x144 320x180 320x240 352x288 432x240 640x360 800x448"""
C920_LARGE = "800x600 864x480 960x720 1024x576 1280x720 1600x896 1920x1080"
C920_MODES = {
    b"YUYV": f"""{C920_SMALL} 800x600@24 864x480@24 960x720@15 1024x576@15 1280x720@10
        1600x896@7.5 1920x1080@5 2304x1296@2 2304x1536@2""",
    b"H264": f"{C920_SMALL} {C920_LARGE}",
    b"MJPG": f"{C920_SMALL} {C920_LARGE}",
}
BRIO_COMMON = """160x120 176x144 320x180 320x240 352x288 424x240 480x270 640x360 800x448 800x600
    848x480 960x540 1024x576 1600x896"""
BRIO_MODES = {
    b"YUYV": f"640x480 {BRIO_COMMON} 340x340 440x440 1280x720 1920x1080",
    b"MJPG": f"640x480@120 {BRIO_COMMON} 1280x720@90 1920x1080@60 2560x1440 3840x2160 4096x2160",
    b"NV12": "640x480 640x360 1280x720 1920x1080",
}


class FakeCapture:
    """Records the requested properties, and delivers no frame."""

    def __init__(self):
        self.properties, self.failure_count = {}, 0
        self.set, self.get = self.properties.__setitem__, self.properties.get

    def isOpened(self):
        self.failure_count -= 1
        return self.failure_count < 0

    def grab(self):
        return False

    def release(self):
        pass


@pytest.fixture
def capture(monkeypatch):
    capture = FakeCapture()
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    modes.log_mode_once.cache_clear()
    return capture


def connect_fake_camera(listed_modes, request, monkeypatch):
    """Answer the enumeration ioctls with the structures of linux/videodev2.h."""

    def answer_ioctl(_, request_code, argument):
        index, fourcc, *size = struct.unpack_from("I4sII", argument)
        rates = {
            tuple(map(int, text.partition("@")[0].split("x"))): float(text.partition("@")[2] or 30)
            for text in listed_modes.get(fourcc, "").split()
        }
        entries = {
            2: [struct.pack("44x4s", code) for code in listed_modes],
            74: [struct.pack("8xIII", 1, *listed_size) for listed_size in rates],
            75: [struct.pack("16xIII", 1, 2, int(2 * rates.get(tuple(size), 0)))],
        }[request_code & 0xFF]
        if index >= len(entries):
            raise OSError
        return entries[index]

    monkeypatch.setattr(fcntl, "ioctl", answer_ioctl)
    Path("video90").touch()
    list(v4l2.V4l2Camera(Path("video90"), request).connect())


@pytest.mark.parametrize(
    ("listed_modes", "mode_request", "expected_mode"),
    [
        (C920_MODES, ModeRequest((224, 224)), "432x240 YUYV at 30 fps"),
        (C920_MODES, ModeRequest((448, 448)), "800x448 MJPG at 30 fps"),
        (C920_MODES, ModeRequest((2240, 1200)), "1920x1080 MJPG at 30 fps"),
        (C920_MODES, ModeRequest((224, 224), (1280, 720)), "1280x720 MJPG at 30 fps"),
        (C920_MODES, ModeRequest((224, 224), (2304, 1536)), "2304x1536 YUYV at 2 fps"),
        (BRIO_MODES, ModeRequest((224, 224)), "424x240 YUYV at 30 fps"),
        (BRIO_MODES, ModeRequest((2240, 2240)), "3840x2160 MJPG at 30 fps"),
        ({b"YUYV": "2592x1944@2 1920x1080 640x480"}, ModeRequest((9, 9)), "640x480 YUYV at 30 fps"),
        (
            {b"YUYV": "640x480@7.5", b"MJPG": "640x480"},
            ModeRequest((9, 9)),
            "640x480 MJPG at 30 fps",
        ),
        ({b"YUYV": "640x480@2"}, ModeRequest((224, 224)), "640x480 YUYV at 2 fps"),
    ],
)
def test_usb_mode_is_requested_and_logged_once(
    listed_modes, mode_request, expected_mode, capture, monkeypatch
):
    messages = []
    monkeypatch.setattr(modes.logger, "info", lambda text, *values: messages.append(text % values))
    for _ in range(2):
        connect_fake_camera(listed_modes, mode_request, monkeypatch)
    size, fourcc, *_ = expected_mode.split()
    assert opencv_capture.get_frame_size(capture) == parse_camera_mode(size)
    assert capture.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*fourcc)
    assert messages == [f"camera video90: mode {expected_mode}"]


def test_unlisted_camera_mode_is_refused_with_the_listed_ones(monkeypatch):
    with pytest.raises(DeviceError, match=r"--camera-mode 100x100 .*1280x720"):
        connect_fake_camera(C920_MODES, ModeRequest((224, 224), (100, 100)), monkeypatch)


@pytest.mark.parametrize("text", ["720p", "0x720", "1280x", ""])
def test_malformed_camera_mode_is_refused(text):
    with pytest.raises(OptionError, match="WIDTHxHEIGHT"):
        View(0, camera_mode=text)


def test_views_of_one_camera_cannot_have_different_modes():
    views = [View("a.avi", name=mode, camera_mode=mode) for mode in ("640x480", "1280x720")]
    with pytest.raises(OptionError, match="same camera-mode"):
        LivePipeline(keep_images=False).set_views(views)


@pytest.mark.parametrize(
    ("view_options", "expected_size"),
    [
        ({}, (1280, 720)),
        ({"roi": (0, 0, 0.25, 0.25)}, (1920, 1080)),
        ({"camera_mode": "640x480"}, (640, 480)),
    ],
)
def test_macos_waits_for_permission_and_requests_a_size(
    view_options, expected_size, capture, monkeypatch
):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(opencv_capture, "_PERMISSION_POLL_SECONDS", 0)
    capture.failure_count, pipeline = 5, LivePipeline(keep_images=False)
    with pytest.raises(DeviceError, match="no frame received"):
        pipeline.start([View(0, **view_options)])
    pipeline.close()
    assert opencv_capture.get_frame_size(capture) == expected_size
