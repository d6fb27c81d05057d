"""Builds classifiers and views from options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clf_runtime.classifier import Classifier, ClassifierLoader
from clf_runtime.config.options import ModelOptions, ViewOptions, list_keys
from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.config.tuned_limit import TunedLimitLoader
from clf_runtime.engine.external_model import Preprocessing
from clf_runtime.errors import ClfError, OptionError
from clf_runtime.flags import parse_numbers
from clf_runtime.images.resize import FULL_FRAME, Region
from clf_runtime.live.view import View


@dataclass(frozen=True, repr=False)
class ConfiguredView(View):
    collect_directory: Path | None = None


def parse_roi(text: str | None) -> Region:
    values = parse_numbers(text, "--roi") or FULL_FRAME
    if len(values) != 4:
        raise OptionError(f"--roi must be four numbers (x,y,width,height), got {text!r}")
    return Region(*values).validate_bounds()


def create_loader(options: ModelOptions, roi: Region = FULL_FRAME) -> ClassifierLoader:
    mean, std = parse_numbers(options.mean, "--mean"), parse_numbers(options.std, "--std")
    load_classifier = partial(
        Classifier,
        device=options.device,
        top_k=options.top_k,
        threshold=options.threshold,
        novelty_limit=options.novelty_limit,
        roi=roi,
        provider=options.provider,
        threads=options.threads,
        labels=options.labels,
        preprocessing=Preprocessing(mean, std, options.size, options.fit),
    )
    return TunedLimitLoader(load_classifier, options.tuned_for)


def get_model_key(options: ModelOptions) -> tuple[object, ...]:
    """Views with equal keys share one classifier."""
    return tuple(getattr(options, key) for key in list_keys(ModelOptions))


def create_view(name: str | None, options: ViewOptions) -> ConfiguredView:
    if options.camera is None:
        raise OptionError("camera is not set")
    return ConfiguredView(
        options.camera,
        name=name,
        roi=parse_roi(options.roi),
        fps=options.fps,
        smooth=options.smooth,
        hold=options.hold,
        camera_mode=options.camera_mode,
        unknown_policy=options.unknown_policy,
        trigger_only=options.trigger_only,
        collect_directory=options.collect,
    )


def map_view_options(
    options: ResolvedOptions, load_view: Callable[[str | None, ViewOptions], ConfiguredView]
) -> list[ConfiguredView]:
    """Load each view table. Options without view tables define one unnamed view."""
    views = [] if options.views else [load_view(None, options)]
    for name, view_options in options.views.items():
        try:
            views.append(load_view(name, view_options))
        except ClfError as error:
            raise type(error)(f"view {name}: {error}") from error
    return views
