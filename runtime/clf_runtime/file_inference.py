"""Inference on any mix of image files, directories and videos, in input order."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from clf_runtime.classifier import Classifier
from clf_runtime.engine.onnx_model import ModelOutputs
from clf_runtime.errors import OptionError
from clf_runtime.images.decode import decode_image
from clf_runtime.images.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_video, walk_files
from clf_runtime.images.resize import FULL_FRAME
from clf_runtime.live.temporal_filters import OutputSmoother, StateDebouncer
from clf_runtime.live.view import FrameResult, View
from clf_runtime.parallel import map_chunks
from clf_runtime.postprocessing import PreprocessedImage
from clf_runtime.prediction import FrameMetadata, Prediction
from clf_runtime.video.file_reader import read_video_frames
from clf_runtime.video.frames import Frame, RateLimiter

_ViewPrediction = tuple[View, Prediction, Frame | None]


class _ViewSample(NamedTuple):
    view: View
    image: PreprocessedImage
    frame: Frame | None


def predict_inputs(
    views: Sequence[View],
    inputs: list[str],
    *,
    keep_images: bool = False,
    keep_frames: bool = False,
) -> Generator[FrameResult, None, None]:
    """Apply every view, whatever its camera, to every image and video frame.

    With `keep_frames`, a result has a `frame` if it is of a video, or a named view crops it.
    """
    if any("://" in name for name in inputs):  # Not quoted, since a URL may hold a password.
        raise OptionError("inputs must be files or directories, got a URL; pass it to --camera")
    debouncers = {view.name: StateDebouncer(view.hold, view.unknown_policy) for view in views}
    for input_type, paths in groupby(_expand_directories(inputs), _get_input_type):
        if input_type == "image":
            samples = _predict_images(views, paths, keep_images, keep_frames)
        elif input_type == "video":
            samples = _predict_videos(views, paths, keep_images, keep_frames)
        else:
            message = "the directory contains no image or video"
            samples = ((views[0], Prediction(str(path), error=message), None) for path in paths)
        for view, prediction, frame in samples:
            debouncer = debouncers[view.name]
            is_change = debouncer.update_state(prediction)
            yield FrameResult(view, debouncer.add_held_state(prediction), frame, is_change)


def predict_video(
    classifier: Classifier, path: str, fps: float | None, smooth: float, keep_images: bool
) -> Generator[Prediction, None, None]:
    """Classify the frames in order, at most `fps` per second of video."""
    view = View(path, model=classifier, fps=fps, smooth=smooth)
    for _, prediction, _ in _predict_videos([view], [path], keep_images, keep_frames=False):
        yield prediction


def _predict_images(
    views: Sequence[View], paths: Iterable[str | Path], keep_images: bool, keep_frames: bool
) -> Iterator[_ViewPrediction]:
    def load_sample(path: str | Path, view: View) -> _ViewSample:
        classifier, metadata = _get_classifier(view), FrameMetadata(str(path), view=view.name)
        image = classifier.preprocess_image(path, False, keep_images, metadata, view.region)
        if keep_frames and image.pixels is not None and view.name and view.region != FULL_FRAME:
            return _ViewSample(view, image, Frame(str(path), decode_image(path)[..., ::-1]))
        return _ViewSample(view, image, None)

    def predict_chunk(chunk: list[tuple[str | Path, View]]) -> list[_ViewPrediction]:
        results: list[_ViewPrediction] = []
        for classifier, samples in _group_by_classifier(load_sample(*item) for item in chunk):
            predictions = classifier.predict_batch([sample.image for sample in samples])
            for sample, prediction in zip(samples, predictions, strict=True):
                results.append((sample.view, prediction, sample.frame))
        return results

    items = ((path, view) for path in paths for view in views)
    return map_chunks(predict_chunk, items, *_select_parallelism(views, keep_frames))


def _predict_videos(
    views: Sequence[View], paths: Iterable[str | Path], keep_images: bool, keep_frames: bool
) -> Iterator[_ViewPrediction]:
    def run_chunk(chunk: list[_ViewSample]) -> list[tuple[_ViewSample, ModelOutputs | None]]:
        results = []
        for classifier, samples in _group_by_classifier(chunk):
            rows = iter(classifier.run_inference([sample.image for sample in samples]).split_rows())
            results += [
                (sample, None if sample.image.pixels is None else next(rows)) for sample in samples
            ]
        return results

    for path in paths:
        smoothers = {view.name: OutputSmoother(view.smooth) for view in views}
        samples = _read_video_samples(views, Path(path), keep_images, keep_frames)
        results = map_chunks(run_chunk, samples, *_select_parallelism(views, keep_frames))
        for (view, image, frame), outputs in results:
            if outputs is None:
                yield view, image.metadata.to_prediction(), None
            else:
                outputs = smoothers[view.name].smooth_outputs(outputs, image.metadata.time or 0)
                yield view, _get_classifier(view).postprocess_outputs([image], outputs)[0], frame


def _read_video_samples(
    views: Sequence[View], path: Path, keep_images: bool, keep_frames: bool
) -> Iterator[_ViewSample]:
    """Frames are resized as they are read, so that only small images are queued."""
    shared_fps = views[0].fps if len({view.fps for view in views}) == 1 else None
    rate_limiters = [RateLimiter(None if shared_fps else view.fps) for view in views]
    for frame in read_video_frames(path, shared_fps):
        for view, rate_limiter in zip(views, rate_limiters, strict=True):
            metadata = frame.to_metadata(view.name)
            if frame.image is None:
                yield _ViewSample(view, PreprocessedImage(metadata), None)
            elif rate_limiter.try_acquire(frame.timestamp or 0):
                image = _get_classifier(view).preprocess_image(
                    frame.image, True, keep_images, metadata, view.region
                )
                yield _ViewSample(view, image, frame if keep_frames else None)


def _group_by_classifier(
    samples: Iterable[_ViewSample],
) -> Iterator[tuple[Classifier, list[_ViewSample]]]:
    for classifier, group in groupby(samples, lambda sample: _get_classifier(sample.view)):
        yield classifier, list(group)


def _select_parallelism(views: Sequence[View], keep_frames: bool) -> tuple[int, int]:
    """Return the worker count and the chunk size. Whole frames are too large to queue in chunks."""
    classifier = _get_classifier(views[0])
    return classifier.threads, 1 if keep_frames else classifier.batch_size


def _get_classifier(view: View) -> Classifier:
    assert view.classifier is not None
    return view.classifier


class _EmptyDirectory(str):
    pass


def _expand_directories(inputs: Iterable[str]) -> Iterator[str | Path]:
    for name in inputs:
        if not Path(name).is_dir():
            yield name
            continue
        files = walk_files(Path(name), IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        yield next(files, None) or _EmptyDirectory(name)
        yield from files


def _get_input_type(path: str | Path) -> str:
    if isinstance(path, _EmptyDirectory):
        return "empty"
    return "video" if is_video(path) else "image"
