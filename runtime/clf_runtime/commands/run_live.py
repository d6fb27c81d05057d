"""Runs the live pipeline, the server, or both."""

from contextlib import ExitStack

import typer

from clf_runtime.commands.sink_dispatcher import SinkDispatcher
from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.config.view_loading import load_views
from clf_runtime.console import silence_stdout
from clf_runtime.errors import require_extra
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.history.retention import RetentionPolicy
from clf_runtime.live.model_reloader import watch_model_files
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.sinks.failure_isolation import IsolatedSink
from clf_runtime.sinks.history import HistorySink
from clf_runtime.sinks.mqtt_topics import Broker


def run_live(options: ResolvedOptions) -> None:
    broker = Broker.from_url(options.mqtt) if options.mqtt and options.has_camera else None
    if broker:
        from clf_runtime.sinks.mqtt import MqttPublisher
    if options.is_serving:
        with require_extra("serve"):
            from clf_runtime.server.lifecycle import Server
    registry = load_views(options)  # After the imports, so that a missing extra is reported first.
    keep_images = options.is_serving or bool(options.save)
    pipeline = LivePipeline(keep_images, run_until_stopped=options.is_serving)
    dispatcher = SinkDispatcher(options, pipeline)
    has_failed = False
    try:
        with ExitStack() as resources:
            resources.enter_context(watch_model_files(registry.models))
            recorder = None
            if options.history_directory and registry.views:
                retention = RetentionPolicy(options.history_directory, options.retention_days)
                recorder = HistoryRecorder(options.history_directory, retention)
                resources.callback(recorder.close)
                history_sink = HistorySink(recorder, registry.views)
                registry.subscribe(history_sink.set_views)
                dispatcher.sinks.append(IsolatedSink(history_sink, "the history"))
            server = Server(registry, pipeline, options, recorder) if options.is_serving else None
            if server:
                resources.callback(server.close)
            resources.callback(pipeline.close)
            if registry.views:
                pipeline.start(registry.views)
                registry.subscribe(pipeline.set_views)
            if broker:
                publisher = MqttPublisher(broker, registry.views, pipeline.trigger_view)
                resources.callback(publisher.close)
                registry.subscribe(publisher.set_views)
                dispatcher.sinks.append(IsolatedSink(publisher, "MQTT"))
                for model in registry.models:
                    model.requires_shared_label = True
            if server:
                server.start()
                dispatcher.sinks += [IsolatedSink(sink, "the server") for sink in server.sinks]
            resources.callback(dispatcher.close)
            if registry.views:
                dispatcher.add_outputs(registry.views)
            dispatcher.dispatch_results(pipeline)
            has_failed = dispatcher.has_input_errors
    except BrokenPipeError:
        silence_stdout()
    except KeyboardInterrupt:
        pass  # The normal way to end a live run.
    raise typer.Exit(int(has_failed))
