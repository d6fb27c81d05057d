"""Connects results to sinks, for both files and live views."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.live.view import FrameResult, Sink, View
from clf_runtime.sinks.failure_isolation import IsolatedSink
from clf_runtime.sinks.roi_warning import RoiWarning
from clf_runtime.sinks.stdout import PipeBackpressure, RecordPrinter
from clf_runtime.sinks.threaded_sink import MAX_QUEUE_LENGTH, ThreadedSink

# With --frames, the reader of stdout may not start reading until this process has exited.
_BACKPRESSURE_TIMEOUT_SECONDS = 1
# Beyond one for each view.
_MAX_QUEUED_IMAGES = 16


class SinkDispatcher:
    """Passes every result to `sinks`. Outputs are the sinks that `--changes` and `--frames` filter.

    With a live `pipeline`, each output runs on a thread and skips predictions when it lags.
    For files, outputs run inline and skip nothing.
    """

    def __init__(self, options: ResolvedOptions, pipeline: LivePipeline | None = None) -> None:
        self.sinks: list[Sink] = [RoiWarning()]
        self.has_input_errors = False
        self._options, self._pipeline = options, pipeline
        self._live_outputs: list[_LiveOutput] = []
        self._resources = ExitStack()

    def add_outputs(self, views: Sequence[View]) -> None:
        options, is_live = self._options, self._pipeline is not None
        output_format = options.output_format
        if options.save:
            from clf_runtime.sinks.annotated_images import MAX_LIVE_BYTES, AnnotatedImageWriter

            writer = AnnotatedImageWriter(options.save, MAX_LIVE_BYTES if is_live else None)
            sink: Sink = IsolatedSink(writer, "--save") if is_live else writer
            self._add_output(sink, max_images=len(views) + _MAX_QUEUED_IMAGES)
        if is_live and output_format == "text" and not options.changes and sys.stdout.isatty():
            from clf_runtime.sinks.terminal_panel import TerminalPanel

            self._add_output(self._resources.enter_context(closing(TerminalPanel(len(views)))))
        elif output_format:
            printer = RecordPrinter(output_format, views, options.changes, is_live)
            timeout_seconds = _BACKPRESSURE_TIMEOUT_SECONDS if options.frames else math.inf
            # A closed pipe ends the run, as in `| head`, unless the run has other consumers.
            has_other_consumers = (
                options.mqtt or options.is_serving or options.save or options.history_directory
            )
            sink = IsolatedSink(printer, "stdout") if is_live and has_other_consumers else printer
            self._add_output(sink, is_ready=PipeBackpressure(timeout_seconds).is_ready)

    def dispatch_results(self, results: Iterable[FrameResult]) -> None:
        """Return when `results` ends or every output has received `--frames` predictions."""
        prediction_count, max_count = 0, self._options.frames or math.inf
        for result in results:
            if result.prediction.error is not None and result.trigger_time is None:
                self.has_input_errors = True
            for sink in self.sinks:
                sink(result)
            if result.prediction.label is not None:
                prediction_count += 1
            if prediction_count >= max_count and not any(
                output.remaining_count for output in self._live_outputs
            ):
                return

    def close(self) -> None:
        self._resources.close()

    def _add_output(
        self, sink: Sink, max_images: int = 0, is_ready: Callable[[], bool] = lambda: True
    ) -> None:
        if self._pipeline:
            max_length = max_images or MAX_QUEUE_LENGTH
            threaded_sink = ThreadedSink(sink, self._pipeline.stop, is_ready, max_length)
            self._resources.callback(threaded_sink.close)
            output = _LiveOutput(threaded_sink, self._options, needs_images=max_images > 0)
            self._live_outputs.append(output)
            self.sinks.append(output)
        elif self._options.changes:
            self.sinks.append(lambda result: sink(result) if result.is_change else None)
        else:
            self.sinks.append(sink)


class _LiveOutput:
    """Enqueues the latest prediction of each view, or with `--changes` every state change."""

    def __init__(self, sink: ThreadedSink, options: ResolvedOptions, needs_images: bool) -> None:
        self._sink, self._changes_only, self._needs_images = sink, options.changes, needs_images
        self.remaining_count = 0 if options.changes else options.frames or math.inf
        """The predictions that this output must still receive before `--frames` ends the run."""

    def __call__(self, result: FrameResult) -> None:
        prediction = result.prediction
        is_selected = result.is_change if self._changes_only else self.remaining_count > 0
        if not (is_selected and (prediction.state or prediction.error)):
            return
        # A stalled output fills its queue, so its items hold no unneeded pixels.
        if prediction.pixels is not None and not self._needs_images:
            prediction = prediction.drop_images()
        item = FrameResult(result.view, prediction, is_change=result.is_change)
        is_state_change = self._changes_only and prediction.label
        is_replaceable = not (prediction.event or prediction.request_id or is_state_change)
        replaced_item = self._sink.put_item(item, prediction.view, is_replaceable)
        if self._changes_only:
            return
        if prediction.label:
            self.remaining_count -= 1
        if replaced_item and replaced_item.prediction.label:
            self.remaining_count += 1
