"""Runs a slow sink on a thread, so that it neither blocks the pipeline nor gets stale results."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from clf_runtime.live.view import FrameResult, Sink
from clf_runtime.parallel import DeferredError

logger = logging.getLogger("edgeclf")

MAX_QUEUE_LENGTH = 10_000
CLOSE_TIMEOUT_SECONDS = 2

Item = TypeVar("Item")


class CoalescingQueue(Generic[Item]):
    """Holds at most one replaceable item per view, and all other items in order.

    Beyond `max_length` items, the oldest is dropped, so that the latest state is always delivered.
    """

    def __init__(self, max_length: int = MAX_QUEUE_LENGTH) -> None:
        self._max_length, self._has_overflowed = max_length, False
        self._items: OrderedDict[Hashable, Item] = OrderedDict()
        self.condition = threading.Condition()

    def __len__(self) -> int:
        return len(self._items)

    def put_item(self, item: Item, view_name: str | None, is_replaceable: bool) -> Item | None:
        """Enqueue `item` and return the pending item that it replaces for `view_name`, or None."""
        with self.condition:
            if is_replaceable:
                replaced_item = self._items.get(view_name)
                self._items[view_name] = item
            else:
                replaced_item = self._items.pop(view_name, None)
                self._items[object()] = item
            if len(self._items) > self._max_length:
                self._items.popitem(last=False)
                if not self._has_overflowed:
                    logger.warning("an output is not being read; dropping its oldest records")
                self._has_overflowed = True
            self.condition.notify()
        return replaced_item

    def pop_item(self) -> Item | None:
        with self.condition:
            return self._items.popitem(last=False)[1] if self._items else None


class ThreadedSink(CoalescingQueue[FrameResult]):
    """Delivers queued results to `sink` whenever `is_ready`, which may block briefly, is true.

    If `sink` raises, `on_failure` is called and `close` raises the exception.
    """

    def __init__(
        self,
        sink: Sink,
        on_failure: Callable[[], None],
        is_ready: Callable[[], bool] = lambda: True,
        max_length: int = MAX_QUEUE_LENGTH,
    ) -> None:
        super().__init__(max_length)
        self._sink, self._on_failure, self._is_ready = sink, on_failure, is_ready
        self._is_closing = False
        self._failure = DeferredError()
        self._thread = threading.Thread(target=self._deliver_results, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Deliver the pending results, and abandon the thread if the sink is blocked."""
        with self.condition:
            self._is_closing = True
            self.condition.notify()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        self._failure.raise_if_set()

    def _deliver_results(self) -> None:
        with self._failure:
            while self._wait_for_item():
                if (self._is_closing or self._is_ready()) and (result := self.pop_item()):
                    self._sink(result)
        if self._failure.error:
            self._on_failure()

    def _wait_for_item(self) -> bool:
        with self.condition:
            self.condition.wait_for(lambda: self._items or self._is_closing)
            return bool(self._items)
