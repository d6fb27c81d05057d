"""Stream decoding apart from demuxing, which OpenCV's own capture does not allow.

Packets can then be skipped up to a keyframe, and each frame size gets a new decoder. OpenCV before
4.13 converts every frame at the stream's first size, so that later ones are frozen or garbled.
"""

import io
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import cv2

from clf_runtime.errors import DeviceError
from clf_runtime.images.decode import Pixels
from clf_runtime.video.frame_schedule import FrameSchedule
from clf_runtime.video.frames import MAX_GRAB_FAILURES, Connection
from clf_runtime.video.opencv_capture import retrieve_frame

RAW_MODE_PARAMETERS = [cv2.CAP_PROP_FORMAT, -1]


class _Codec(NamedTuple):
    sps_pattern: re.Pattern[bytes]
    """Of a sequence parameter set (SPS), which holds the frame size."""
    idr_pattern: re.Pattern[bytes]
    """Of an IDR slice. After other keyframes, frames may refer to earlier ones."""
    delimiter: bytes
    """An access unit delimiter, without which the parser delays each frame until the next."""


_CODECS = {
    b"h264": _Codec(
        re.compile(rb"\0\0\x01([\x27\x47\x67].*?)\0*(?:\0\0\x01|\Z)", re.S),
        re.compile(rb"\0\0\x01[\x25\x45\x65]"),
        b"\0\0\0\x01\x09\xf0",
    ),
    b"hevc": _Codec(
        re.compile(rb"\0\0\x01(\x42\x01.*?)\0*(?:\0\0\x01|\Z)", re.S),
        re.compile(rb"\0\0\x01[\x26\x28]\x01"),
        b"\0\0\0\x01\x46\x01\x50",
    ),
}
_MJPEG_FOURCC = b"MJPG"
_MAX_SKIPPED_PACKETS = 1000
# In frames. A larger difference between packets and frames is not due to B-frames.
_MAX_DECODER_DELAY = 4


def is_codec_supported(demuxer: cv2.VideoCapture) -> bool:
    return _get_fourcc(demuxer) in (*_CODECS, _MJPEG_FOURCC)


def decode_packets(demuxer: cv2.VideoCapture, schedule: FrameSchedule) -> Connection:
    """`demuxer` must be open with `RAW_MODE_PARAMETERS`."""
    if _get_fourcc(demuxer) == _MJPEG_FOURCC:
        yield from (partial(bytes, packet) for packet, _ in _read_packets(demuxer))
        return
    stream = _SegmentStream(demuxer)
    while stream.start_segment():
        schedule.reset_keyframes()
        with closing(_SegmentDecoder(stream)) as decoder:
            yield from decoder.decode_segment(schedule)


class _SegmentStream(io.BufferedIOBase):
    """An Annex B byte stream that ends before a keyframe with a different SPS."""

    def __init__(self, demuxer: cv2.VideoCapture) -> None:
        self._codec, self._packets = _CODECS[_get_fourcc(demuxer)], _read_packets(demuxer)
        _, extradata = demuxer.retrieve(flag=int(demuxer.get(cv2.CAP_PROP_CODEC_EXTRADATA_INDEX)))
        header = b"" if extradata is None else extradata.tobytes()
        self._header = header if self._codec.sps_pattern.search(header) else b""
        self._keyframe, self._buffer = b"", io.BytesIO()
        self._next_keyframe: bytes | None = None
        self._sps: list[bytes] = []
        self._has_segment_ended = self.is_probing = False
        self.is_idr = False
        """Of the last packet received."""
        self.backlog: deque[bytes] = deque()
        """Packets that the decoder has yet to read."""
        self.read_packet_count = 0

    def start_segment(self) -> bool:
        """Return False if the stream ends, or has no keyframe in `_MAX_SKIPPED_PACKETS`."""
        packets = islice(self._packets, _MAX_SKIPPED_PACKETS)
        keyframes = (packet for packet, is_keyframe in packets if is_keyframe)
        keyframe, self._next_keyframe = self._next_keyframe or next(keyframes, None), None
        if keyframe is None:
            return False
        if not self._codec.sps_pattern.search(keyframe):  # The session description has it.
            keyframe = self._header + keyframe
        self._keyframe, self._sps = keyframe, self._codec.sps_pattern.findall(keyframe)
        self._buffer, self.is_probing, self._has_segment_ended = io.BytesIO(), True, False
        self.backlog, self.read_packet_count = deque([keyframe]), 0
        self.is_idr = bool(self._codec.idr_pattern.search(keyframe))
        return True

    def receive_packet(self) -> bool:
        """Append the next packet to `backlog`. Return False at the end of the segment."""
        if self._has_segment_ended:
            return False
        packet, is_keyframe = next(self._packets, (b"", False))
        if is_keyframe and self._codec.sps_pattern.findall(packet) not in ([], self._sps):
            packet, self._next_keyframe = b"", packet
        self._has_segment_ended = not packet
        if packet:
            self.backlog.append(packet)
            self.is_idr = is_keyframe and bool(self._codec.idr_pattern.search(packet))
        return bool(packet)

    def read(self, size: int | None = -1) -> bytes:
        if chunk := self._buffer.read(size):
            return chunk
        if not (self.backlog or self.receive_packet()):
            return b""
        # FFmpeg probes about 30 frames on opening. Repeating the keyframe avoids waiting for them.
        packet = self._keyframe if self.is_probing else self.backlog.popleft()
        self._buffer = io.BytesIO(packet + self._codec.delimiter)
        self.read_packet_count += 1
        return self._buffer.read(size)

    def seek(self, *_: Any) -> int:
        return -1


class _SegmentDecoder:
    def __init__(self, stream: _SegmentStream) -> None:
        reader = cast("cv2.IStreamReader", stream)  # The binding takes an `io.BufferedIOBase`.
        self._capture = cv2.VideoCapture(reader, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        stream.is_probing = False
        self._stream, self._frame_count, self._has_frame = stream, 0, False

    def decode_segment(self, schedule: FrameSchedule) -> Connection:
        """While keyframes suffice, a packet is decoded only if a frame that needs it is."""
        stream = self._stream
        while True:
            delay = stream.read_packet_count - self._frame_count
            can_skip = stream.is_idr and delay <= _MAX_DECODER_DELAY
            schedule.record_packet(can_skip, time.monotonic())
            if can_skip and len(stream.backlog) > 1:
                # With B-frames, the decoder returns a frame only after `delay` more packets.
                stream.backlog = deque([stream.backlog[-1]] * (1 + delay))
            if not schedule.is_keyframe_only:
                self._decode_backlog()
            yield self._retrieve_frame
            if not stream.receive_packet():
                return

    def close(self) -> None:
        self._capture.release()

    def _retrieve_frame(self) -> Pixels | None:
        self._decode_backlog()
        return retrieve_frame(self._capture) if self._has_frame else None

    def _decode_backlog(self) -> None:
        failure_count = 0
        while self._stream.backlog:
            self._has_frame = self._capture.grab()
            self._frame_count += self._has_frame
            failure_count += not self._has_frame
            if failure_count >= MAX_GRAB_FAILURES:
                raise DeviceError("the stream's packets cannot be decoded")


def _get_fourcc(capture: cv2.VideoCapture) -> bytes:
    return int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little", signed=True)


def _read_packets(demuxer: cv2.VideoCapture) -> Iterator[tuple[bytes, bool]]:
    """Yield each packet, and whether it is a keyframe."""
    while (packet := demuxer.read()[1]) is not None:
        yield packet.tobytes(), bool(demuxer.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME))
