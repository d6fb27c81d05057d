"""A sink that copies classified images into class directories, as a dataset to review."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY, infer_layout
from clf_runtime.dataset.editing.class_names import escape_file_name
from clf_runtime.dataset.frame_extraction import SAMPLING_FPS
from clf_runtime.errors import OptionError
from clf_runtime.file_io import (
    compute_sha256,
    copy_exclusively,
    publish_file,
    remove_stale_temporary_files,
    reserve_temporary_path,
)
from clf_runtime.images.discovery import is_image
from clf_runtime.images.encode import encode_jpeg
from clf_runtime.live.view import FrameResult, View
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.prediction import Prediction
from clf_runtime.tasks import TASKS
from clf_runtime.video.frames import RateLimiter

_JPEG_QUALITY = 95


class ClassSorter:
    """An image that already exists anywhere under `root` is not copied again.

    A result that has a frame is saved as a JPEG of the view's region.
    """

    def __init__(self, root: Path, views: Sequence[View]) -> None:
        specs = [view.classifier.spec for view in views if view.classifier]
        spec = specs[0]
        if any(other.labels != spec.labels for other in specs):
            raise OptionError("--sort requires views whose models have the same labels")
        if TASKS[spec.task].is_multi_label:
            raise OptionError("--sort does not support multi-label models; use --format csv")
        root.mkdir(parents=True, exist_ok=True)
        remove_stale_temporary_files(root, recursive=True)
        layout = infer_layout(root)
        existing_classes = layout.get_training_directories()
        find_index, directories = (
            build_name_lookup(list(existing_classes)),
            list(existing_classes.values()),
        )
        self._directories: dict[str, Path] = {}
        for label, class_name in zip(spec.labels, spec.class_names, strict=True):
            index = find_index(class_name)
            new_directory = layout.training_root / escape_file_name(class_name)
            self._directories[label] = new_directory if index is None else directories[index]
        self._unlabeled_directory = layout.root / UNLABELED_DIRECTORY
        for directory in {self._unlabeled_directory, *self._directories.values()}:
            remove_stale_temporary_files(directory)
        # Hidden directories are included, so that an image in the trash is not copied back.
        self._unhashed_paths_by_size: dict[int, list[Path]] = defaultdict(list)
        for path in root.rglob("*"):
            if is_image(path.name) and path.is_file():
                self._unhashed_paths_by_size[path.stat().st_size].append(path)
        self._hashes: set[str] = set()
        self._rate_limiters: dict[tuple[str, str | None], RateLimiter] = {}
        self.outcome_counts: Counter[str] = Counter()

    def __call__(self, result: FrameResult) -> None:
        prediction, source = result.prediction, Path(result.prediction.source)
        if prediction.label is None or not self._is_sampled(result):
            return
        region = result.roi_image
        content = source.read_bytes() if region is None else encode_jpeg(region, _JPEG_QUALITY)
        self._hashes.update(map(compute_sha256, self._unhashed_paths_by_size.pop(len(content), [])))
        if (file_hash := hashlib.sha256(content).hexdigest()) in self._hashes:
            self.outcome_counts["duplicates skipped"] += 1
            return
        if prediction.is_uncertain:
            directory, outcome = self._unlabeled_directory, f"into {UNLABELED_DIRECTORY}"
        else:
            directory, outcome = self._directories[prediction.label], "into class directories"
        if region is None:
            copy_exclusively(source, directory / source.name)
        else:
            with reserve_temporary_path(directory) as temporary_path:
                temporary_path.write_bytes(content)
                publish_file(temporary_path, directory / _build_file_name(prediction))
        self._hashes.add(file_hash)
        self.outcome_counts[outcome] += 1

    def _is_sampled(self, result: FrameResult) -> bool:
        """Consecutive frames are near-duplicates, so a view without `fps` is subsampled."""
        prediction = result.prediction
        if prediction.time is None or result.view.fps:
            return True
        key = prediction.source, prediction.view
        return self._rate_limiters.setdefault(key, RateLimiter(SAMPLING_FPS)).try_acquire(
            prediction.time
        )


def _build_file_name(prediction: Prediction) -> str:
    stem = "-".join(filter(None, [Path(prediction.source).stem, prediction.view]))
    frame_suffix = "" if prediction.frame is None else f"-{prediction.frame:06d}"
    return f"{escape_file_name(stem)}{frame_suffix}.jpg"
