"""Verified loading of a live model, and hot reload when its file changes."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clf_runtime.cache import compute_cache_key, get_cache_directory
from clf_runtime.classifier import Classifier, ClassifierLoader
from clf_runtime.engine.model_loader import log_model_info
from clf_runtime.engine.reference import REFERENCE_KEY, check_reference
from clf_runtime.errors import ClfError, ModelError
from clf_runtime.file_io import PathLike, remove_stale_temporary_files, write_atomically
from clf_runtime.model_store import (
    DEFAULT_MODEL_NAME,
    MODELS_DIRECTORY,
    ModelStore,
    find_model_file,
)
from clf_runtime.spec import Precision

logger = logging.getLogger("edgeclf")

POLL_INTERVAL_SECONDS = 0.5


class ModelReloader:
    """A reload replaces `classifier`, so predictions in progress finish with the previous one.

    The last valid model is copied to the cache, and runs if the file is invalid at the next start.
    """

    def __init__(
        self,
        load_classifier: ClassifierLoader,
        model_path: PathLike | None,
        allow_missing: bool = False,
    ) -> None:
        self._load_classifier, self._model_path = load_classifier, model_path
        self.classifier: Classifier | None = None
        self.error_message: str | None = None
        """Why the most recent file was rejected."""
        self.requires_shared_label = False
        """Whether a new file that has none of the active labels needs `activate_files`."""
        self._approved_sha256: str | None = None
        self._lock = threading.RLock()
        self._attempted_stats = self._previous_stats = self._read_file_stats()
        if not allow_missing or self._attempted_stats:
            self._load_initial_model()

    @property
    def path(self) -> Path:
        """The watched file, which may not exist yet."""
        try:
            return find_model_file(self._model_path)
        except ModelError:
            path = Path(self._model_path or DEFAULT_MODEL_NAME)
            return MODELS_DIRECTORY / path if str(self._model_path or path) == path.name else path

    def find_training_files(self) -> ModelStore | None:
        """Return the store that has the running model's checkpoint, report and metrics."""
        checkpoint_sha256 = self.classifier.spec.checkpoint_sha256 if self.classifier else ""
        return ModelStore(self.path).find_training_files(checkpoint_sha256)

    def poll_files(self) -> None:
        with self._lock:
            stats = self._read_file_stats()
            # The files must be unchanged for one interval, because a copy is not atomic.
            if stats and stats == self._previous_stats and stats != self._attempted_stats:
                with suppress(ClfError, OSError):  # Already logged.
                    self.reload_model()
            self._previous_stats = stats

    def reload_model(self) -> None:
        """Load the watched file now. If that raises, the active model stays."""
        with self._lock:
            self._attempted_stats = self._read_file_stats()
            try:
                classifier = self._load_verified(self._model_path)
                self._check_labels(classifier)
            except (ClfError, OSError) as error:
                self.error_message = str(error)
                logger.warning("not reloading the model: %s", error)
                raise
            self._set_classifier(classifier)

    def select_onnx_path(self, store: ModelStore, precision: Precision) -> Path:
        """Return the path in `store` at which a file of `precision` is loaded once it is active."""
        return (
            store.directory / self.path.name if self._model_path else store.get_onnx_path(precision)
        )

    def activate_files(self, source: ModelStore) -> None:
        """Verify and publish the files of `source`, which a following poll loads."""

        def verify_file(path: Path) -> None:
            self._approved_sha256 = self._load_verified(path).spec.checkpoint_sha256

        if self._model_path and not (source.directory / self.path.name).is_file():
            raise ModelError(f"{source.directory} has no {self.path.name}, which --model names")
        ModelStore(self.path).activate_files(source, verify_file)

    def _load_initial_model(self) -> None:
        find_model_file(self._model_path)  # A missing file is a usage error, with no fallback.
        try:
            self._set_classifier(self._load_verified(self._model_path))
        except ModelError as error:
            with suppress(ClfError, OSError):
                self.classifier = self._load_verified(self._get_fallback_path())
            if self.classifier is None:
                raise
            self.error_message = str(error)
            logger.warning("using the last valid model: %s", error)
            log_model_info(self.classifier.model)

    def _load_verified(self, path: PathLike | None) -> Classifier:
        classifier = self._load_classifier(path)
        model = classifier.model
        if REFERENCE_KEY in model.metadata and not (check := check_reference(model)).passed:
            raise ModelError(
                f"{model.path} failed the reference check: logit deviation "
                f"{check.deviation:.2g} exceeds tolerance {check.tolerance:g}; "
                "copy it again, or try the FP32 file"
            )
        return classifier

    def _check_labels(self, classifier: Classifier) -> None:
        if not (self.requires_shared_label and self.classifier):
            return
        is_approved = classifier.spec.checkpoint_sha256 == self._approved_sha256
        if not is_approved and set(classifier.labels).isdisjoint(self.classifier.labels):
            raise ModelError(
                f"{classifier.model.path} shares no label with the model that is publishing to "
                "MQTT; restart clf-run to use it"
            )

    def _set_classifier(self, classifier: Classifier) -> None:
        self.classifier, self.error_message, self._approved_sha256 = classifier, None, None
        log_model_info(classifier.model)
        try:
            path, content = self._get_fallback_path(), classifier.model.model_bytes
            remove_stale_temporary_files(path.parent)
            if not path.is_file() or path.read_bytes() != content:
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
        except OSError as error:
            logger.warning("cannot keep a copy of the last valid model: %s", error)

    def _get_fallback_path(self) -> Path:
        key = compute_cache_key(self.path.absolute())
        return get_cache_directory("last-valid") / key / self.path.name

    def _read_file_stats(self) -> list[tuple[int, int, int]]:
        paths = [self.path]
        if not self._model_path:  # The default model may resolve to its INT8 file.
            paths.append(ModelStore(paths[0]).get_onnx_path("int8"))
        try:
            stats = [path.stat() for path in paths if path.exists()]
        except OSError:
            return []
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


@contextmanager
def watch_model_files(reloaders: Iterable[ModelReloader]) -> Iterator[None]:
    """Poll on a background thread, so that a reload does not block inference."""
    stop_event, unique_reloaders = threading.Event(), set(reloaders)

    def poll_reloaders() -> None:
        while unique_reloaders and not stop_event.wait(POLL_INTERVAL_SECONDS):
            for reloader in unique_reloaders:
                reloader.poll_files()

    threading.Thread(target=poll_reloaders, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
