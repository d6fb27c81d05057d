"""Reports the failures of an operation that is retried indefinitely."""

import logging
import math
import time

from clf_runtime.errors import get_first_line

logger = logging.getLogger("edgeclf")

_MIN_WARNING_INTERVAL_SECONDS = 60


class FailureLog:
    """Logs at most one failure a minute."""

    def __init__(self, name: str) -> None:
        self._name, self._warning_time = name, -math.inf

    def log_failure(self, error: Exception) -> None:
        if time.monotonic() - self._warning_time > _MIN_WARNING_INTERVAL_SECONDS:
            self._warning_time = time.monotonic()
            logger.warning("%s failed, and will be retried: %s", self._name, get_first_line(error))
