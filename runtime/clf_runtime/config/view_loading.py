"""Builds the views of a live process from options."""

from dataclasses import replace

from clf_runtime.config.loading import (
    ConfiguredView,
    create_loader,
    create_view,
    get_model_key,
    map_view_options,
    parse_roi,
)
from clf_runtime.config.options import ViewOptions
from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.config.view_registry import ViewRegistry
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.model_store import to_model_id


def load_views(options: ResolvedOptions) -> ViewRegistry:
    """Load each distinct model once."""
    if not options.has_camera:
        load_classifier = create_loader(options, parse_roi(options.roi))
        model = ModelReloader(load_classifier, options.model, allow_missing=bool(options.collect))
        return ViewRegistry([], [model], options.collect)

    models: dict[tuple[object, ...], ModelReloader] = {}

    def load_view(name: str | None, view_options: ViewOptions) -> ConfiguredView:
        view = create_view(name, view_options)
        model_key = get_model_key(view_options)
        if model_key not in models:
            models[model_key] = ModelReloader(
                create_loader(view_options), view_options.model, bool(view.collect_directory)
            )
        return replace(view, model=models[model_key])

    views = map_view_options(options, load_view)
    flag_values, classifier = options.flag_values, next(iter(models.values())).classifier
    if classifier and "novelty_limit" in flag_values:  # The web UI may save the flags as a config.
        flag_values = {"tuned_for": to_model_id(classifier.spec.checkpoint_sha256), **flag_values}
    return ViewRegistry(views, list(models.values()), None, options.config, flag_values)
