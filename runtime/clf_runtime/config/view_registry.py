"""The owner of a running process's views."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from clf_runtime.config.loading import ConfiguredView
from clf_runtime.config.reader import OptionValues
from clf_runtime.config.writer import create_config, delete_view, save_view
from clf_runtime.console import format_command
from clf_runtime.errors import ClfError, OptionError
from clf_runtime.file_io import remove_stale_temporary_files
from clf_runtime.images.resize import Region
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.live.view import View, check_views, get_host_name


class ViewNotFoundError(ClfError):
    """No view has the requested name, or the process has no camera."""


class ViewRegistry:
    """Saves each edit to the config file, then notifies the subscribers. Thread-safe.

    An empty `view_name` selects the first view. `collect_directory` applies if there are no views.
    Without a `config_path`, the first edit creates a config file from `flag_values`.
    """

    def __init__(
        self,
        views: Sequence[ConfiguredView],
        models: Sequence[ModelReloader],
        collect_directory: Path | None = None,
        config_path: Path | None = None,
        flag_values: OptionValues | None = None,
    ) -> None:
        self.views, self.models, self.config_path = tuple(views), tuple(models), config_path
        self.restart_command: str | None = None
        """The command that restores the edited views, if an edit created the config file."""
        self._collect_directory, self._flag_values = collect_directory, flag_values or {}
        self.has_roi_override = bool(config_path and "roi" in self._flag_values)
        """Whether a restart with the same flags would override the saved regions."""
        self._subscribers: list[Callable[[Sequence[View]], None]] = []
        self._lock = threading.Lock()
        remove_stale_temporary_files(config_path.resolve().parent if config_path else Path())

    @property
    def collect_directories(self) -> set[Path]:
        directories = [self._collect_directory, *(view.collect_directory for view in self.views)]
        return set(filter(None, directories))

    def get_view(self, view_name: str | None) -> ConfiguredView:
        for view in self.views:
            if not view_name or view.name == view_name:
                return view
        if self.views:
            raise ViewNotFoundError(f"there is no view {view_name}")
        raise ViewNotFoundError("there is no camera; start the server with --camera")

    def get_model(self, view_name: str | None) -> ModelReloader:
        model = self.get_view(view_name).model if view_name or self.views else self.models[0]
        assert isinstance(model, ModelReloader)
        return model

    def get_collect_directory(self, view_name: str | None) -> Path | None:
        return self.get_view(view_name).collect_directory if self.views else self._collect_directory

    def subscribe(self, callback: Callable[[Sequence[View]], None]) -> None:
        """Call `callback` with the new views on each later edit."""
        self._subscribers.append(callback)

    def add_view(self, view_name: str | None, new_name: str | None, roi: Region) -> None:
        """Add a view with the camera and model of the view `view_name`."""
        with self._lock:
            source = self.get_view(view_name)
            views = list(self.views)
            if source.name is None:  # Named after the host, it keeps its MQTT topics.
                views = [replace(source, name=get_host_name())]
            views.append(replace(source, name=new_name, roi=roi))
            check_views(views)
            if source.name is None:
                save_view(self._ensure_config(), views[0].name, source.roi)
            save_view(self._ensure_config(), new_name, roi, source.name, must_be_new=True)
            self._publish_views(views)

    def update_view(self, view_name: str | None, new_name: str | None, roi: Region) -> None:
        with self._lock:
            old_view = self.get_view(view_name)
            new_view = replace(old_view, name=new_name, roi=roi)
            views = [new_view if view is old_view else view for view in self.views]
            check_views(views)
            path, is_renamed = self._ensure_config(), new_name != old_view.name
            save_view(path, new_name, roi, old_view.name, rename=True, must_be_new=is_renamed)
            self._publish_views(views)

    def remove_view(self, view_name: str) -> None:
        with self._lock:
            removed_view = self.get_view(view_name)
            views = [view for view in self.views if view is not removed_view]
            if not any(view.camera == removed_view.camera for view in views):
                raise OptionError(
                    f"{view_name} is its camera's only view; remove it in the config file"
                )
            delete_view(self._ensure_config(), view_name)
            self._publish_views(views)

    def _ensure_config(self) -> Path:
        if self.config_path is None:
            path = self.config_path = create_config(self._flag_values)
            # The default model is looked up in the working directory.
            change_directory = format_command(["pushd" if os.name == "nt" else "cd", Path.cwd()])
            run_command = format_command(["clf-run", "--config", path])
            self.restart_command = f"{change_directory} && {run_command}"
        return self.config_path

    def _publish_views(self, views: list[ConfiguredView]) -> None:
        for callback in self._subscribers:
            callback(views)
        self.views = tuple(views)
