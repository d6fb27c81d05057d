"""Warns once per view if its first video frames are all out of distribution."""

import logging
from collections import Counter

from clf_runtime.live.view import FrameResult

logger = logging.getLogger("edgeclf")

_CHECKED_FRAME_COUNT = 15


class RoiWarning:
    def __init__(self) -> None:
        self._frame_counts: Counter[str | None] = Counter()
        self._checked_views: set[str | None] = set()

    def __call__(self, result: FrameResult) -> None:
        prediction, view_name = result.prediction, result.prediction.view
        if prediction.label is None or prediction.frame is None or view_name in self._checked_views:
            return
        self._frame_counts[view_name] += 1
        if prediction.reason != "unfamiliar":
            self._checked_views.add(view_name)
        elif self._frame_counts[view_name] == _CHECKED_FRAME_COUNT:
            self._checked_views.add(view_name)
            logger.warning(
                "the first %d predictions for %s are all unknown (out of distribution). "
                "Check that --roi matches the region of the training images",
                _CHECKED_FRAME_COUNT,
                view_name or prediction.source,
            )
