"""Progress and error messages for downloads of pretrained weights."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses
from urllib.error import HTTPError

from huggingface_hub import constants as hub_constants

from clf_runtime.errors import get_first_line

logger = logging.getLogger("edgeclf")

_ADVICE_BY_STATUS = {
    401: "Set HF_TOKEN to a valid token",
    403: "Check that HF_TOKEN has access, and that no proxy blocks the request",
    404: "Check HF_ENDPOINT, if it is set",
    429: "Retry later, or set HF_TOKEN for a higher rate limit",
}
_URL = re.compile(r"\w+://\S+")  # It may contain a password or a signature.

# The hub's HTTP client raises OverflowError for a timeout of over 24 days, which a user may set to
# disable the timeout.
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


class _RetryReporter(logging.Handler):
    """Joins the hub client's two records per retry, the cause and the delay, into one notice."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        self._arch, self._cause = arch, ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "[Retry " in message:
            logger.warning("downloading %s: %s. %s", self._arch, self._cause, message)
        else:
            self._cause = _URL.sub("URL", message.partition(" thrown while")[0])


@contextmanager
def log_hub_retries(arch: str) -> Iterator[None]:
    """Log each retry of the Hugging Face client, and none of its other warnings."""
    hub_logger = logging.getLogger("huggingface_hub")
    previous_state = hub_logger.handlers, hub_logger.propagate
    hub_logger.handlers, hub_logger.propagate = [_RetryReporter(arch)], False
    try:
        yield
    finally:
        hub_logger.handlers, hub_logger.propagate = previous_state


def describe_download_error(error: BaseException, uses_hub: bool) -> tuple[str, str]:
    """Return the cause and its fix. The hub client wraps most HTTP errors as a cache miss."""
    response = getattr(error, "response", None)
    status = error.code if isinstance(error, HTTPError) else getattr(response, "status_code", None)
    if status:
        advice = _ADVICE_BY_STATUS.get(status, "Retry later") if uses_hub else "Retry later"
        return f"the server answered HTTP {status} {responses.get(status, '')}".strip(), advice
    if error.__cause__:
        return describe_download_error(error.__cause__, uses_hub)
    cause = _URL.sub("URL", get_first_line(error)).rstrip(".")
    return cause, "Check the connection and the free disk space"
