"""RTSP streams, on both decoding paths: OpenCV's own, and the one for OpenCV before 4.13."""

import subprocess
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pytest

from clf_runtime.video import network_stream
from clf_runtime.video.frame_schedule import FrameSchedule
from tests.system.rtp_streamer import start_rtsp_streamer

pytestmark = pytest.mark.system

ENCODER_OPTIONS = {
    ".h264": "-c:v libx264 -f h264",
    ".h265": "-c:v libx265 -x265-params log-level=none -f hevc",
}


@pytest.fixture(autouse=True, params=["installed", "before 4.13"])
def _opencv_version(request, monkeypatch):
    if request.param != "installed":
        monkeypatch.setattr(network_stream, "OPENCV_VERSION", (4, 11))


def encode_stream(suffix, color, size, frame_count, keyframe_interval):
    command = f"""ffmpeg -v error -f lavfi -i color={color}:{size} -frames:v {frame_count}
        -tune zerolatency -threads 1 -g {keyframe_interval} {ENCODER_OPTIONS[suffix]} -"""
    return subprocess.run(command.split(), check=True, capture_output=True).stdout


def read_colors(url):
    """Return each run of equal colors. A frame that is not of one color is `garbled`."""
    colors = []
    with closing(network_stream.connect_url(url, FrameSchedule(None))) as connection:
        for retrieve in filter(None, connection):
            channels = retrieve()[::8, ::8].argmax(axis=2)
            colors.append("BGR"[channels.max()] if channels.min() == channels.max() else "garbled")
    return [color for color, _ in groupby(colors)]


@pytest.mark.parametrize("suffix", ENCODER_OPTIONS)
def test_frames_follow_a_change_of_resolution(suffix):
    segments = [("red", "320x240"), ("lime", "160x120"), ("blue", "640x360"), ("red", "320x360")]
    stream_path = Path(f"a{suffix}")
    stream_path.write_bytes(b"".join(encode_stream(suffix, *part, 40, 15) for part in segments))
    with start_rtsp_streamer(stream_path, fps=100) as url:
        assert read_colors(url) == ["R", "G", "B", "R"]


@pytest.mark.parametrize("suffix", ENCODER_OPTIONS)
def test_first_keyframe_may_arrive_after_the_open_timeout(suffix, monkeypatch):
    monkeypatch.setattr(network_stream, "OPEN_TIMEOUT_SECONDS", 1)
    stream_path = Path(f"a{suffix}")
    stream_path.write_bytes(encode_stream(suffix, "red", "320x240", 140, 100))
    with start_rtsp_streamer(stream_path, fps=50, first_frame_index=2) as url:
        assert read_colors(url) == ["R"]
