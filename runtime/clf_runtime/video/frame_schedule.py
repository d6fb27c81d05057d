"""Which frames of a camera are due: a rate limit that prefers keyframes where they suffice."""

import math

from clf_runtime.video.frames import RateLimiter

# Keyframes are rarely more frequent.
_MAX_KEYFRAME_FPS = 2
# Bounds the memory of undecoded packets, and the time to decode them on demand.
_MAX_KEYFRAME_INTERVAL_SECONDS = 12
_INTERVAL_TOLERANCE = 1.05


class FrameSchedule:
    """A source that can skip to a keyframe calls `record_packet` before each `try_acquire`."""

    def __init__(self, fps: float | None) -> None:
        self._rate_limiter = RateLimiter(fps)
        self.can_skip_packets = fps is not None and fps <= _MAX_KEYFRAME_FPS
        """False once triggers are used, which must not wait for skipped packets to be decoded."""
        self.reset_keyframes()

    def reset_keyframes(self) -> None:
        self._keyframe_time, self._keyframe_interval = -math.inf, math.inf
        self._is_keyframe = self.is_keyframe_only = False

    def record_packet(self, is_keyframe: bool, now: float) -> None:
        elapsed_seconds, self._is_keyframe = now - self._keyframe_time, is_keyframe
        if is_keyframe:
            self._keyframe_time, self._keyframe_interval = now, elapsed_seconds
        max_interval = min(
            _INTERVAL_TOLERANCE * self._rate_limiter.period, _MAX_KEYFRAME_INTERVAL_SECONDS
        )
        self.is_keyframe_only = (
            self.can_skip_packets and max(self._keyframe_interval, elapsed_seconds) <= max_interval
        )

    def try_acquire(self, now: float) -> bool:
        """A keyframe is due if the next would be late. Any frame is due once a keyframe is late."""
        if not self.is_keyframe_only:
            return self._rate_limiter.try_acquire(now)
        lead_seconds = self._keyframe_interval if self._is_keyframe else 0
        return self._rate_limiter.try_acquire(now, lead_seconds - self._rate_limiter.period / 5)
