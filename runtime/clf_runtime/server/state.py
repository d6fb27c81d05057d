"""The state that the routes share: views, their status, and their dataset editors."""

from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from clf_runtime.config.loading import ConfiguredView
from clf_runtime.config.view_registry import ViewRegistry
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.live.view import FrameResult
from clf_runtime.server.view_status import ViewStatus, ViewStatusStore
from clf_runtime.video.camera_reader import CameraReader


class ServerState:
    """A `view_name` of None, as in a request that names no view, selects the first view."""

    def __init__(
        self, registry: ViewRegistry, pipeline: LivePipeline, history: HistoryRecorder | None
    ) -> None:
        self.history = history
        self.registry, self.pipeline, self.status_store = registry, pipeline, ViewStatusStore()
        self.status_store.set_views(registry.views)
        registry.subscribe(self.status_store.set_views)
        # Paths that resolve to one directory share an editor, and so its lock.
        roots = {directory: directory.resolve() for directory in registry.collect_directories}
        editors = {root: DatasetEditor(root) for root in set(roots.values())}
        self._editors = {directory: editors[root] for directory, root in roots.items()}

    def get_status(self, view_name: str | None) -> ViewStatus:
        name = self.registry.get_view(view_name).name
        return self.status_store.statuses.get(name) or ViewStatus()

    def get_live_result(self, view_name: str | None) -> FrameResult | None:
        status = self.get_status(view_name)
        return status.result if status.camera_state == "live" else None

    def get_camera_reader(self, view_name: str | None) -> CameraReader:
        return self.pipeline.get_camera_reader(self.registry.get_view(view_name))

    def get_editor(self, view_name: str | None) -> DatasetEditor:
        if (directory := self.registry.get_collect_directory(view_name)) is None:
            raise HTTPException(404, "there is no dataset; start the server with --collect")
        return self._editors[directory]

    def get_unlabeled_directory(self, result: FrameResult) -> Path | None:
        assert isinstance(result.view, ConfiguredView)
        directory = result.view.collect_directory
        return self._editors[directory].index.unlabeled_directory if directory else None

    def read_active_metrics(self, view_name: str | None) -> dict[str, Any]:
        store = self.registry.get_model(view_name).find_training_files()
        return store.read_metrics() if store else {}
