"""The public inference API: preprocess, run the model, postprocess."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count

import cv2
import numpy as np
from numpy.typing import NDArray

from clf_runtime.defaults import DEFAULT_NOVELTY_LIMIT, DEFAULT_THRESHOLD, DEFAULT_TOP_K
from clf_runtime.engine.external_model import Preprocessing
from clf_runtime.engine.model_loader import load_model
from clf_runtime.engine.onnx_model import (
    ACCELERATOR_BATCH_SIZE,
    HEATMAP_OUTPUT,
    ModelOutputs,
    open_shared_model,
)
from clf_runtime.engine.providers import CPU
from clf_runtime.errors import ImageDecodeError, ModelError, OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.images.decode import ImageSource, read_oriented_shape
from clf_runtime.images.discovery import is_video
from clf_runtime.images.heatmap import project_heatmap
from clf_runtime.images.resize import FULL_FRAME, Region, load_image, resize_to_input
from clf_runtime.label_files import read_labels
from clf_runtime.model_store import locate_file
from clf_runtime.parallel import count_usable_cpus, map_chunks
from clf_runtime.postprocessing import PostprocessOptions, PreprocessedImage, build_prediction
from clf_runtime.prediction import FrameMetadata, Prediction
from clf_runtime.spec import Device
from clf_runtime.tasks import TASKS

# A CPU batch is small enough to stay in cache.
_MAX_CPU_BATCH_PIXELS = 4 * 224 * 224
_MAX_CPU_BATCH_SIZE = 32


class Classifier:
    """An image classifier. Thread-safe.

    Without `model`, it loads `model.onnx` from the working directory or `models/`, or on a CPU the
    `model.int8.onnx` of the same checkpoint. A prediction is `unknown` when its confidence is
    below `threshold` or its novelty is above `novelty_limit`.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        device: Device = "auto",
        *,
        top_k: int = DEFAULT_TOP_K,
        threshold: float = DEFAULT_THRESHOLD,
        novelty_limit: float = DEFAULT_NOVELTY_LIMIT,
        roi: tuple[float, float, float, float] = FULL_FRAME,
        provider: str | None = None,
        threads: int | None = None,
        labels: PathLike | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise OptionError(f"threads must be at least 1, got {threads}")
        postprocess_options = PostprocessOptions(top_k, threshold, novelty_limit)
        self.region = Region(*roi).validate_bounds()
        self.threads = threads or count_usable_cpus()
        open_model = partial(
            open_shared_model,
            thread_count=self.threads,
            labels=read_labels(locate_file(labels)) if labels else None,
            preprocessing=preprocessing or Preprocessing(),
        )
        self.model = load_model(model, device, provider, open_model)
        self.spec = self.model.spec
        self.labels = self.spec.labels
        if novelty_limit == math.inf and TASKS[self.spec.task].is_anomaly:
            raise OptionError(
                f"novelty_limit is inf, at which the anomaly model {self.model.path} would pass "
                "every defect; remove --novelty-limit, or use a finite value such as 1.2"
            )
        self.postprocess_options = postprocess_options.restrict_to_model(self.spec)

    def predict(
        self,
        image: ImageSource,
        *,
        bgr: bool = False,
        keep_pictures: bool = False,
        heat: bool = False,
    ) -> Prediction:
        """Classify a path, bytes, PIL image or RGB array, or raise `ImageDecodeError`."""
        if heat and HEATMAP_OUTPUT not in self.model.output_names:
            raise ModelError(
                f"heat=True, but {self.model.path} has no heatmap output; clf-export adds one "
                "for networks that end in global average pooling, as the default does"
            )
        sample = self.preprocess_image(image, bgr, keep_pictures or heat)
        (prediction,) = self.predict_batch([sample], threaded=True)
        if prediction.error:
            raise ImageDecodeError(f"{prediction.source}: {prediction.error}")
        if not heat or prediction.coarse_heatmap is None:
            return prediction
        heatmap = project_heatmap(
            prediction.coarse_heatmap, self.spec.input, self.region, *read_oriented_shape(image)
        )
        return replace(prediction if keep_pictures else prediction.drop_images(), heat=heatmap)

    def predict_many(
        self, images: Iterable[ImageSource], *, bgr: bool = False, keep_pictures: bool = False
    ) -> Iterator[Prediction]:
        """Lazy, ordered and parallel. An unreadable image's prediction has an `error`."""
        if isinstance(images, str | bytes | os.PathLike):
            raise OptionError(
                f"images must be an iterable, got {type(images).__name__}; "
                "use predict for one image"
            )

        def predict_chunk(chunk: list[ImageSource]) -> list[Prediction]:
            samples = [self.preprocess_image(image, bgr, keep_pictures) for image in chunk]
            return self.predict_batch(samples)

        return map_chunks(predict_chunk, images, self.threads, self.batch_size)

    def compute_embedding(self, image: ImageSource, *, bgr: bool = False) -> NDArray[np.float32]:
        """Return the image's features as a unit vector. Dot products are cosine similarities."""
        sample = self.preprocess_image(image, bgr)
        if sample.pixels is None:
            raise ImageDecodeError(f"{sample.metadata.source}: {sample.metadata.error}")
        return self.model.compute_embedding(sample.pixels)

    def stream(
        self,
        source: int | PathLike,
        *,
        fps: float | None = None,
        smooth: float = 0.0,
        keep_pictures: bool = False,
    ) -> Generator[Prediction, None, None]:
        """Classify every frame of a video file, or the newest frames of a camera or URL.

        `fps` limits the predictions per second. `smooth` is the time constant, in seconds, of an
        exponential moving average over the model's outputs.
        """
        # These modules import this one.
        from clf_runtime.file_inference import predict_video
        from clf_runtime.live.pipeline import watch
        from clf_runtime.live.view import View

        if is_video(source):
            return predict_video(self, str(source), fps, smooth, keep_pictures)
        view = View(source, roi=self.region, model=self, fps=fps, smooth=smooth)
        return watch([view], keep_pictures=keep_pictures)

    def copy_with_all_labels(self) -> "Classifier":
        """Return a classifier of the same model whose predictions list every label in `top`."""
        classifier = copy(self)
        classifier.postprocess_options = replace(self.postprocess_options, top_k=len(self.labels))
        return classifier

    # The stages of a prediction, for callers that batch or smooth between them.

    def predict_batch(
        self, samples: list[PreprocessedImage], threaded: bool = False
    ) -> list[Prediction]:
        return self.postprocess_outputs(samples, self.run_inference(samples, threaded))

    def preprocess_image(
        self,
        source: ImageSource,
        bgr: bool = False,
        keep_images: bool = False,
        metadata: FrameMetadata | None = None,
        region: Region = FULL_FRAME,
    ) -> PreprocessedImage:
        """Decode, crop and resize. A `region` overrides the classifier's `roi`."""
        if metadata is None:
            is_path = isinstance(source, str | os.PathLike)
            metadata = FrameMetadata(str(source) if is_path else f"<{type(source).__name__}>")
        region = self.region if region == FULL_FRAME else region
        try:
            image = load_image(source, self.spec.input, region)
        except ImageDecodeError as error:
            return PreprocessedImage(replace(metadata, error=str(error)))
        pixels = resize_to_input(image, self.spec.input)
        if bgr and isinstance(source, np.ndarray):  # Converted after the resize, which is cheaper.
            pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            image = image[..., ::-1]
        return PreprocessedImage(metadata, pixels, image if keep_images else None)

    def run_inference(
        self, samples: list[PreprocessedImage], threaded: bool = False
    ) -> ModelOutputs:
        """Return one row for each sample that has pixels."""
        batch = [sample.pixels for sample in samples if sample.pixels is not None]
        if not batch:
            return ModelOutputs(np.empty((0, len(self.labels)), np.float32))
        return self.model.run_batch(np.stack(batch) if len(batch) > 1 else batch[0][None], threaded)

    def postprocess_outputs(
        self, samples: list[PreprocessedImage], outputs: ModelOutputs
    ) -> list[Prediction]:
        rows = count()
        return [
            sample.metadata.to_prediction()
            if sample.pixels is None
            else build_prediction(sample, outputs, next(rows), self.spec, self.postprocess_options)
            for sample in samples
        ]

    @property
    def batch_size(self) -> int:
        if self.model.provider != CPU:
            return ACCELERATOR_BATCH_SIZE
        pixel_count = self.spec.input.height * self.spec.input.width
        return max(1, min(_MAX_CPU_BATCH_PIXELS // pixel_count, _MAX_CPU_BATCH_SIZE))


ClassifierLoader = Callable[[PathLike | None], Classifier]
"""A factory with bound options. A model path of None selects the default model."""
