"""The entry point of `clf-run`. Imports are lazy, so that `--help` does not load NumPy."""

from typing import Annotated, Any

import typer

from clf_runtime.config.options import RunOptions
from clf_runtime.config.resolution import ResolvedOptions, resolve_options
from clf_runtime.console import run_command
from clf_runtime.flags import VersionFlag, add_option_flags


@add_option_flags(RunOptions)
def run(
    context: typer.Context,
    inputs: Annotated[list[str] | None, typer.Argument(help="Images, directories, videos.")] = None,
    version: VersionFlag = False,
    **parsed_values: Any,
) -> None:
    """Classify images, directories, videos or a camera."""
    _dispatch_command(resolve_options(context, inputs or [], parsed_values))


def _dispatch_command(options: ResolvedOptions) -> None:
    import cv2

    from clf_runtime.images.decode import allow_large_images

    cv2.setNumThreads(1)  # The workers use every core, and OpenCV's threads spin between frames.
    allow_large_images()
    if options.is_live:
        from clf_runtime.commands.run_live import run_live

        return run_live(options)

    if not (options.check or options.benchmark or options.evaluate):
        from clf_runtime.commands.predict_files import predict_files

        return predict_files(options)

    from clf_runtime.commands.measure_model import benchmark_model, check_model, evaluate_model
    from clf_runtime.config.loading import create_loader, parse_roi

    load_classifier = create_loader(options, parse_roi(options.roi))
    output_format = options.format or "text"
    if options.check:
        check_model(load_classifier, options.model, output_format)
    elif options.benchmark:
        benchmark_model(load_classifier, options.model, options.inputs, output_format)
    else:
        evaluate_model(load_classifier, options, output_format)


def main() -> None:
    run_command(run)
