"""Merges option sources. Precedence: flags and environment, view table, top level, defaults."""

from dataclasses import dataclass, replace
from typing import Any

import typer

from clf_runtime.config.options import OutputFormat, RunOptions, ViewOptions, has_marker
from clf_runtime.errors import OptionError
from clf_runtime.flags import SINGLE_USE

_LIVE_ONLY_KEYS = (
    "camera",
    "trigger_only",
    "collect",
    "serve",
    "show",
    "mqtt",
    "save",
    "frames",
    "history_directory",
)


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions(RunOptions):
    inputs: list[str]
    views: dict[str, ViewOptions]
    flag_values: dict[str, Any]
    """The options that were given on the command line."""

    @property
    def has_camera(self) -> bool:
        return self.camera is not None or bool(self.views)

    @property
    def has_live_camera(self) -> bool:
        return self.has_camera and not self.inputs

    @property
    def is_serving(self) -> bool:
        return self.serve or self.show or any(view.collect for view in (self, *self.views.values()))

    @property
    def is_live(self) -> bool:
        """False when the views are applied to input files."""
        return (self.has_camera or self.is_serving) and not self.inputs

    @property
    def output_format(self) -> OutputFormat | None:
        """None if no predictions are printed."""
        if self.is_serving and not self.changes:
            return self.format
        return self.format or "text"


def resolve_options(
    context: typer.Context, inputs: list[str], parsed_values: dict[str, Any]
) -> ResolvedOptions:
    values, flag_values, overrides = dict(parsed_values), {}, {}
    for key in parsed_values:
        if has_marker(key, SINGLE_USE):
            values[key] = _get_single_value(key, values[key] or [])
        source = getattr(context.get_parameter_source(key), "name", None)
        if source == "COMMANDLINE":
            flag_values[key] = values[key]
        if source in ("COMMANDLINE", "ENVIRONMENT"):
            overrides[key] = values[key]
    options = ResolvedOptions(**values, inputs=inputs, views={}, flag_values=flag_values)
    if options.config is not None:
        from clf_runtime.config.reader import read_config

        top_level, view_tables = read_config(options.config, context)
        has_task = options.inputs or options.has_camera or options.is_serving
        if not (top_level or view_tables or has_task or options.check or options.benchmark):
            raise OptionError(f"{options.config} is empty; add a camera, such as camera = 0")
        if inputs and (view_tables or "camera" in top_level):
            # A test of a config must not publish, record or serve as the live process does.
            defaults = {key: getattr(RunOptions, key) for key in _LIVE_ONLY_KEYS}
            overrides |= defaults | flag_values
        top_level.setdefault("tuned_for", "")  # A config must name the model of its limit.
        if "novelty_limit" in overrides:
            overrides.setdefault("tuned_for", None)
        options = replace(options, **top_level | overrides)
        views: dict[str, ViewOptions] = {
            name: replace(options, **table | overrides) for name, table in view_tables.items()
        }
        options = replace(options, views=views)
    _check_combination(options)
    return options


def _get_single_value(key: str, values: list[str]) -> str | None:
    if len(values) > 1:
        raise OptionError(f"--{key} is given {len(values)} times; define views with --config")
    return values[0] if values else None


def _check_trigger_source(options: ResolvedOptions) -> None:
    if not options.has_live_camera:
        raise OptionError("--trigger-only requires a camera; pass --camera or --config")
    if not (options.is_serving or options.mqtt):
        raise OptionError("--trigger-only requires a source of triggers; add --serve or --mqtt")


def _check_combination(options: ResolvedOptions) -> None:
    diagnostic_count = sum((options.evaluate, options.check, options.benchmark))
    is_server_only = options.is_serving and not options.has_camera
    if diagnostic_count + options.is_serving > 1:
        raise OptionError("--evaluate, --check, --benchmark and --serve are mutually exclusive")
    if options.baseline_model is not None and not options.evaluate:
        raise OptionError("--baseline-model requires --evaluate and a dataset")
    if diagnostic_count and options.has_camera:
        raise OptionError("--evaluate, --check and --benchmark accept no camera; pass --model")
    if options.inputs and (options.camera is not None or options.is_serving or options.check):
        raise OptionError("--camera, --serve and --check accept no input files or directories")
    if (options.frames or options.changes) and (diagnostic_count or is_server_only):
        raise OptionError("--frames and --changes require a camera or files to classify")
    if options.save and (is_server_only or options.check or options.benchmark):
        raise OptionError("--save requires a camera, files to classify or --evaluate")
    if options.sort and (diagnostic_count or options.is_live or "changes" in options.flag_values):
        raise OptionError(
            "--sort accepts only input files, without --changes; for a camera, use --collect"
        )
    if any(view.trigger_only for view in options.views.values() or [options]):
        _check_trigger_source(options)
    if "history_directory" in options.flag_values and not options.has_live_camera:
        raise OptionError("--history-directory requires a camera; pass --camera or --config")
    if "retention_days" in options.flag_values and not options.history_directory:
        raise OptionError("--retention-days requires --history-directory")
    if not options.retention_days > 0:
        raise OptionError(f"retention-days must be > 0, got {options.retention_days}")
    if "mqtt" in options.flag_values and not options.has_live_camera:
        raise OptionError("--mqtt requires a camera; pass --camera or --config")
