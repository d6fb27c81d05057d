"""Low frame rates decode only keyframes. The streams are files, read against a simulated clock."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from clf_runtime.video import packet_decoder
from clf_runtime.video.frame_schedule import FrameSchedule

pytestmark = pytest.mark.system

STREAM_FPS, FRAME_COUNT, BIT_COUNT, BAR_WIDTH = 25, 500, 10, 16
# Encoder options, and the frames by which B-frames delay any decoder.
ENCODINGS = {
    "h264": ("-c:v libx264 -tune zerolatency -f h264", 0),
    "h264 with B-frames": ("-c:v libx264 -bf 2 -f h264", 2),
    "h265": ("-c:v libx265 -tune zerolatency -x265-params log-level=none:open-gop=0 -f hevc", 0),
}


def encode_counter(encoder_options, keyframe_indices):
    """Each frame shows its index in binary, as vertical bars."""
    bits = (np.arange(FRAME_COUNT)[:, None] >> np.arange(BIT_COUNT)) & 1
    frames = (255 * bits).astype(np.uint8).repeat(BAR_WIDTH, axis=1)[:, None].repeat(64, axis=1)
    keyframe_times = ",".join(str(index / STREAM_FPS) for index in keyframe_indices)
    command = f"""ffmpeg -v error -f rawvideo -pix_fmt gray -s {BIT_COUNT * BAR_WIDTH}x64
        -r {STREAM_FPS} -i - -pix_fmt yuv420p -g 1000 -sc_threshold 0 -threads 1
        -force_key_frames {keyframe_times} {encoder_options} stream"""
    subprocess.run(command.split(), input=frames.tobytes(), check=True)
    return Path("stream")


@pytest.fixture
def read_stream(monkeypatch):
    clock, decoders = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(packet_decoder, "time", SimpleNamespace(monotonic=lambda: clock.now))

    class RecordingDecoder(packet_decoder._SegmentDecoder):
        def __init__(self, stream):
            super().__init__(stream)
            decoders.append(self)

    monkeypatch.setattr(packet_decoder, "_SegmentDecoder", RecordingDecoder)

    def read_frames(path, fps, requested_indices=()):
        """Return the index shown at each packet index, and the decoded count at each packet."""
        schedule, shown_indices, decoded_counts = FrameSchedule(fps), {}, []
        demuxer = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, packet_decoder.RAW_MODE_PARAMETERS)
        for index, retrieve in enumerate(packet_decoder.decode_packets(demuxer, schedule)):
            if schedule.try_acquire(clock.now) or index in requested_indices:
                bits = retrieve()[32, BAR_WIDTH // 2 :: BAR_WIDTH, 0] > 127
                shown_indices[index] = int(bits @ (1 << np.arange(BIT_COUNT)))
            decoded_counts.append(decoders[0]._frame_count)
            clock.now = (index + 1) / STREAM_FPS
        return shown_indices, decoded_counts

    return read_frames


@pytest.mark.parametrize(("encoder_options", "delay"), ENCODINGS.values(), ids=ENCODINGS)
def test_only_due_keyframes_are_decoded(read_stream, encoder_options, delay):
    path = encode_counter(encoder_options, range(0, FRAME_COUNT, STREAM_FPS))
    shown_indices, decoded_counts = read_stream(path, fps=0.5)
    assert list(shown_indices)[-8:] == list(range(100, FRAME_COUNT, 50))
    assert all(0 <= index - shown <= delay for index, shown in shown_indices.items())
    assert decoded_counts[-1] - decoded_counts[99] == 8 * (1 + delay)


@pytest.mark.parametrize(("encoder_options", "delay"), ENCODINGS.values(), ids=ENCODINGS)
def test_requested_frame_between_keyframes_is_current(read_stream, encoder_options, delay):
    path = encode_counter(encoder_options, range(0, FRAME_COUNT, STREAM_FPS))
    requested_indices = {126, 212, 213, 349}
    shown_indices, _ = read_stream(path, 0.5, requested_indices)
    assert all(0 <= index - shown_indices[index] <= delay for index in requested_indices)


@pytest.mark.parametrize(("encoder_options", "delay"), ENCODINGS.values(), ids=ENCODINGS)
def test_rate_holds_when_keyframes_become_rare(read_stream, encoder_options, delay):
    path = encode_counter(encoder_options, [*range(0, 150, STREAM_FPS), 400, 425, 450, 475])
    shown_indices, _ = read_stream(path, fps=1)
    assert len(shown_indices) == pytest.approx(FRAME_COUNT / STREAM_FPS, abs=1)
    assert np.diff(list(shown_indices)).max() <= 1.2 * STREAM_FPS
    assert all(0 <= index - shown <= delay for index, shown in shown_indices.items())
