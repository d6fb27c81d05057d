"""Keeps a failing optional sink from stopping the pipeline or the other sinks."""

from clf_runtime.failure_log import FailureLog
from clf_runtime.live.view import FrameResult, Sink


class IsolatedSink:
    """Logs the exceptions of `sink`, at most once a minute, and calls it again for each result."""

    def __init__(self, sink: Sink, name: str) -> None:
        self._sink, self._failure_log = sink, FailureLog(name)

    def __call__(self, result: FrameResult) -> None:
        try:
            self._sink(result)
        except Exception as error:
            self._failure_log.log_failure(error)
