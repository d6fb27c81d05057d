"""Types and rate helpers shared by all frame sources."""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

from clf_runtime.errors import OptionError
from clf_runtime.images.decode import Pixels, decode_image
from clf_runtime.prediction import FrameMetadata

FrameRetriever = Callable[[], Pixels | bytes | None]
"""Decodes the frame just captured. It is not called for frames that a rate limit skips."""

Connection = Generator[FrameRetriever | None, None, None]
"""One camera connection. It yields None while waiting, and ends on disconnection."""

STALL_TIMEOUT_SECONDS = 3.0
OPEN_TIMEOUT_SECONDS = 4.0
# `grab` fails both at a corrupt frame and at the end of a stream, but only the end keeps failing.
MAX_GRAB_FAILURES = 1000


@dataclass(frozen=True, slots=True)
class Frame:
    """`image` is a BGR array or JPEG bytes. It is None for an `error` or an `event`."""

    source: str
    image: Pixels | bytes | None = None
    index: int | None = None
    timestamp: float | None = None
    error: str | None = None
    event: str | None = None
    is_lagging: bool = False
    """The previous frame was dropped, so inference is slower than the camera."""
    monotonic_time: float = 0.0
    """When a camera captured it. Durations use this, since `timestamp` follows the system clock."""
    is_scheduled: bool = True
    """False if the rate limit would have skipped it, and it was captured only for a trigger."""

    @property
    def size_bytes(self) -> int:
        return (
            len(self.image) if isinstance(self.image, bytes) else getattr(self.image, "nbytes", 0)
        )

    def decode_bgr(self) -> Pixels | None:
        return decode_image(self.image)[..., ::-1] if isinstance(self.image, bytes) else self.image

    def to_metadata(self, view: str | None = None) -> FrameMetadata:
        return FrameMetadata(self.source, self.index, self.timestamp, self.error, self.event, view)


class RateLimiter:
    """Accepts at most `fps` frames per second, or every frame if `fps` is None."""

    def __init__(self, fps: float | None) -> None:
        if fps is not None and not fps > 0:
            raise OptionError(f"fps must be > 0, got {fps}")
        self.period = 1 / fps if fps else 0.0
        self._next_time = float("-inf")

    def try_acquire(self, now: float, lead_seconds: float = 0) -> bool:
        """`lead_seconds` accepts a frame that much earlier, without moving the schedule."""
        # The upper tolerance keeps jitter from halving the rate when `fps` equals the camera's.
        if now + lead_seconds < self._next_time - self.period / 10:
            return False
        is_on_schedule = abs(now - self._next_time) < self.period
        self._next_time = (self._next_time if is_on_schedule else now) + self.period
        return True


class FpsMeter:
    def __init__(self) -> None:
        self._timestamps: deque[float] = deque(maxlen=30)

    def record_frame(self) -> float:
        """Return the frame rate over the most recent frames."""
        self._timestamps.append(time.monotonic())
        return (len(self._timestamps) - 1) / max(self._timestamps[-1] - self._timestamps[0], 1e-6)
