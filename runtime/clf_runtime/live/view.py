"""A view, and its result for one frame."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from clf_runtime.classifier import Classifier
from clf_runtime.defaults import DEFAULT_HOLD_SECONDS, DEFAULT_UNKNOWN_POLICY, UnknownPolicy
from clf_runtime.errors import OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import FULL_FRAME, Region
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.live.temporal_filters import check_hold, check_smooth, check_unknown_policy
from clf_runtime.prediction import Prediction
from clf_runtime.video.frames import Frame, RateLimiter
from clf_runtime.video.modes import parse_camera_mode

MAX_VIEW_COUNT = 256
MAX_NAME_LENGTH = 100

# A trigger-only view still takes frames at this rate, to report its camera's state.
_IDLE_FPS = 2.0


@dataclass(frozen=True)
class View:
    """A camera, a region of interest and a model.

    A `model` that is a path or None is reloaded when its file changes; a `Classifier` is not.
    `fps` limits the predictions per second, `smooth` is the time constant in seconds of their
    moving average, and a label becomes the view's state after it has persisted for `hold` seconds.
    `camera_mode`, such as `"1280x720"`, overrides the mode selected for a USB or CSI camera.
    An `unknown_policy` of `"keep-state"` keeps the state through up to 60 s of unknown predictions.
    """

    camera: int | PathLike
    _: KW_ONLY
    name: str | None = None
    roi: tuple[float, float, float, float] = FULL_FRAME
    model: PathLike | Classifier | ModelReloader | None = None
    fps: float | None = None
    smooth: float = 0.0
    hold: float = DEFAULT_HOLD_SECONDS
    camera_mode: str | None = None
    unknown_policy: UnknownPolicy = DEFAULT_UNKNOWN_POLICY
    trigger_only: bool = False

    def __post_init__(self) -> None:
        self.region.validate_bounds()
        RateLimiter(self.fps)  # Its constructor validates the range.
        check_smooth(self.smooth)
        check_hold(self.hold)
        check_unknown_policy(self.unknown_policy)
        parse_camera_mode(self.camera_mode)
        name = self.name
        if name is not None and not (name.strip() and len(name) <= MAX_NAME_LENGTH):
            raise OptionError(f"view name must have 1 to {MAX_NAME_LENGTH} characters: {name!r}")
        code_points = map(ord, name or "")
        if any(0xFDD0 <= code <= 0xFDEF or code & 0xFFFE == 0xFFFE for code in code_points):
            raise OptionError(f"view name {name!a} contains a Unicode noncharacter; remove it")

    def __repr__(self) -> str:
        return f"View(name={self.name!r}, roi={tuple(self.roi)})"  # `camera` may hold a password.

    @property
    def region(self) -> Region:
        return Region(*self.roi)

    @property
    def scheduled_fps(self) -> float | None:
        """The maximum rate at which the view takes frames that no trigger has requested."""
        return self.fps or (_IDLE_FPS if self.trigger_only else None)

    @property
    def classifier(self) -> Classifier | None:
        """The active classifier, or None if the model is not loaded."""
        model = self.model.classifier if isinstance(self.model, ModelReloader) else self.model
        return model if isinstance(model, Classifier) else None


def check_views(views: Sequence[View]) -> None:
    names = [view.name for view in views]
    if not 1 <= len(views) <= MAX_VIEW_COUNT:
        raise OptionError(f"expected 1 to {MAX_VIEW_COUNT} views, got {len(views)}")
    if len(set(names)) < len(names) or (None in names and len(names) > 1):
        raise OptionError(f"each view needs a unique name, got {names}")


def get_host_name() -> str:
    """Return the host name without its domain. An unnamed view is published under this name."""
    return socket.gethostname().partition(".")[0]


@dataclass(frozen=True)
class FrameResult:
    """A prediction, error or event. If the frame is not classified, `prediction` has no label."""

    view: View
    prediction: Prediction
    frame: Frame | None = None
    is_change: bool = False
    """True for a change of the debounced state, an event or an error: what `--changes` prints."""
    trigger_time: float | None = None
    """The monotonic time of the trigger that requested this result."""

    @cached_property
    def full_frame_bgr(self) -> Pixels | None:
        return self.frame.decode_bgr() if self.frame else None

    @cached_property
    def roi_image(self) -> Pixels | None:
        """The region of interest in RGB, at the camera's resolution."""
        if self.full_frame_bgr is None:
            return None
        return np.ascontiguousarray(self.view.region.crop_image(self.full_frame_bgr)[..., ::-1])


Sink = Callable[[FrameResult], None]
