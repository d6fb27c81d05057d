"""Classifies images, directories and videos."""

import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import typer

from clf_runtime.classifier import Classifier
from clf_runtime.commands.sink_dispatcher import SinkDispatcher
from clf_runtime.config.loading import (
    ConfiguredView,
    create_loader,
    create_view,
    get_model_key,
    map_view_options,
)
from clf_runtime.config.options import ViewOptions
from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.console import print_notice, silence_stdout
from clf_runtime.engine.model_loader import log_model_info
from clf_runtime.errors import OptionError
from clf_runtime.file_inference import predict_inputs
from clf_runtime.sinks.class_sorter import ClassSorter


def predict_files(options: ResolvedOptions) -> None:
    inputs = options.inputs
    views = _load_views(options)
    if not inputs:
        raise OptionError("nothing to classify; pass images, directories or videos, or --camera 0")
    check_output_directory(options.save, "--save", inputs)
    check_output_directory(options.sort, "--sort", inputs)
    dispatcher = SinkDispatcher(options)
    sorter = ClassSorter(options.sort, views) if options.sort else None
    if sorter:
        dispatcher.sinks.append(sorter)
    dispatcher.add_outputs(views)
    results = predict_inputs(
        views, inputs, keep_images=bool(options.save), keep_frames=bool(sorter)
    )
    is_interrupted = False
    try:
        with closing(results):
            dispatcher.dispatch_results(results)
            sys.stdout.flush()
    except BrokenPipeError:
        silence_stdout()
    except KeyboardInterrupt:
        is_interrupted = True
    if sorter:
        outcomes = (f"{count} {outcome}" for outcome, count in sorter.outcome_counts.items())
        print_notice(f"sorted: {', '.join(outcomes)}")
    raise typer.Exit(int(is_interrupted or dispatcher.has_input_errors))


def _load_views(options: ResolvedOptions) -> list[ConfiguredView]:
    classifiers: dict[tuple[object, ...], Classifier] = {}

    def load_view(name: str | None, view_options: ViewOptions) -> ConfiguredView:
        if (key := get_model_key(view_options)) not in classifiers:
            classifiers[key] = create_loader(view_options)(view_options.model)
            log_model_info(classifiers[key].model)
        view = create_view(name, replace(view_options, camera=""))  # The inputs replace its camera.
        return replace(view, model=classifiers[key])

    return map_view_options(options, load_view)


def check_output_directory(directory: Path | None, flag: str, inputs: Iterable[str | Path]) -> None:
    for input_path in inputs:
        if directory and directory.resolve().is_relative_to(Path(input_path).resolve()):
            raise OptionError(f"{flag} {directory} must be outside the input {input_path}")
