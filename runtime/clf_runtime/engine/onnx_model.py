"""One loaded ONNX file: `uint8` pixels in, model outputs out."""

import math
import threading
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from clf_runtime.engine.external_model import ExternalModelAdapter, Preprocessing
from clf_runtime.engine.onnx_graph import compute_external_data_fingerprint
from clf_runtime.engine.providers import (
    CPU,
    Provider,
    Session,
    build_provider_error,
    create_session,
)
from clf_runtime.errors import ClfError, ModelError, get_first_line
from clf_runtime.spec import SPEC_KEY, ModelSpec

INPUT_NAME = "pixels"
HEATMAP_OUTPUT = "heat"
EMBEDDING_OUTPUT = "embedding"
ACCELERATOR_BATCH_SIZE = 16

# The graph's output names, in the order of the fields of `ModelOutputs`.
_OUTPUT_NAMES = ("probabilities", "novelty", HEATMAP_OUTPUT)
# One image is too little work for more threads than this.
_MAX_THREADS_PER_IMAGE = 4


class ModelOutputs(NamedTuple):
    probabilities: NDArray[np.float32]
    novelty: NDArray[np.float32] | None = None
    heatmap: NDArray[np.float32] | None = None

    def split_rows(self) -> list["ModelOutputs"]:
        """Return each image's outputs as a batch of one."""
        return [
            ModelOutputs._make(None if output is None else output[row : row + 1] for output in self)
            for row in range(len(self.probabilities))
        ]


class OnnxModel:
    """Thread-safe."""

    def __init__(
        self,
        path: Path,
        provider: Provider,
        thread_count: int,
        labels: tuple[str, ...] | None = None,
        preprocessing: Preprocessing | None = None,
        model_bytes: bytes | None = None,
    ) -> None:
        self.path, self.provider = path, provider
        self._data_directory = path.absolute().parent
        self._thread_count = min(thread_count, _MAX_THREADS_PER_IMAGE) if provider == CPU else 1
        self._sessions: dict[tuple[int, int], Session] = {}
        self._lock = threading.Lock()
        self._adapter: ExternalModelAdapter | None = None
        # Retained, so that a later session runs this model even if an export replaces the file.
        self.model_bytes = path.read_bytes() if model_bytes is None else model_bytes
        # This operator takes its range from the whole batch, so images would affect each other.
        self._is_batch_dependent = b"DynamicQuantizeLinear" in self.model_bytes
        try:
            self._load_spec(labels, preprocessing or Preprocessing())
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from error
        except ClfError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if provider == CPU:
                raise ModelError(f"{path}: inference failed: {get_first_line(error)}") from error
            # CUDA loads cuDNN only at the first convolution. If the file is the cause, this raises.
            OnnxModel(path, CPU, 1, labels, preprocessing, self.model_bytes)
            raise build_provider_error(provider, get_first_line(error)) from error

    def run_batch(self, batch: NDArray[np.uint8], threaded: bool = False) -> ModelOutputs:
        """`threaded` enables intra-op parallelism, for a caller that has no worker threads."""
        thread_count = self._thread_count if threaded else 1
        if self._adapter:
            return ModelOutputs(self._adapter.run_batch(self._get_session(thread_count), batch))
        if self._is_batch_dependent or len(batch) == 1:
            chunk_size = 1
        else:
            # An accelerator compiles a plan for each shape, so it only ever sees two.
            chunk_size = len(batch) if self.provider == CPU else ACCELERATOR_BATCH_SIZE
        session = self._get_session(thread_count, chunk_size)
        arrays = _run_in_chunks(session, self.output_names, batch, chunk_size)
        outputs = dict(zip(self.output_names, arrays, strict=True))
        return ModelOutputs._make(map(outputs.get, _OUTPUT_NAMES))

    def compute_embedding(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return one image's features, scaled to unit length."""
        session = self._get_session(self._thread_count)
        if self._adapter or EMBEDDING_OUTPUT not in [item.name for item in session.get_outputs()]:
            raise ModelError(
                f"{self.path} has no {EMBEDDING_OUTPUT} output; if clf-train wrote its checkpoint, "
                "export that again with clf-export"
            )
        features = session.run([EMBEDDING_OUTPUT], {INPUT_NAME: pixels[None]})[0][0]
        return np.asarray(features / (np.linalg.norm(features) + 1e-12), np.float32)

    def _load_spec(self, labels: tuple[str, ...] | None, preprocessing: Preprocessing) -> None:
        """Read the spec, and verify it with one trial run."""
        session = self._get_session(1)
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map
        self.output_names: list[str] = []
        if SPEC_KEY not in self.metadata:
            self._adapter = ExternalModelAdapter(session, self.model_bytes, labels, preprocessing)
            self.spec, labels = self._adapter.spec, None
        elif preprocessing != Preprocessing():
            raise ModelError("it stores its preprocessing; drop --mean, --std, --size and --fit")
        else:
            self.spec = ModelSpec.from_json(self.metadata[SPEC_KEY])
            graph_outputs = {output.name for output in session.get_outputs()}
            self.output_names = [name for name in _OUTPUT_NAMES if name in graph_outputs]
        zeros = np.zeros((1, self.spec.input.height, self.spec.input.width, 3), np.uint8)
        probabilities = self.run_batch(zeros).probabilities
        labels = labels or self.spec.labels
        if probabilities.shape != (1, len(labels)):
            raise ModelError(f"it has {probabilities.size} outputs but {len(labels)} labels")
        if not np.isfinite(probabilities).all():
            raise ModelError("its outputs are not finite, so its weights are corrupt")
        self.spec = replace(self.spec, labels=labels)

    def _get_session(self, thread_count: int, batch_size: int = 1) -> Session:
        fixed_batch_size = 0 if self.provider == CPU else batch_size
        with self._lock:
            if (key := (thread_count, fixed_batch_size)) not in self._sessions:
                self._sessions[key] = create_session(
                    self.model_bytes,
                    self.provider,
                    thread_count,
                    batch_size=fixed_batch_size,
                    data_directory=self._data_directory,
                )
            return self._sessions[key]


def _run_in_chunks(
    session: Session, output_names: list[str], batch: NDArray[np.uint8], chunk_size: int
) -> list[NDArray[np.float32]]:
    """Run `chunk_size` images at a time, padding the last chunk with repeats."""
    if chunk_size == len(batch):
        return list(session.run(output_names, {INPUT_NAME: batch}))
    chunks = np.resize(batch, (math.ceil(len(batch) / chunk_size), chunk_size, *batch.shape[1:]))
    results = (session.run(output_names, {INPUT_NAME: chunk}) for chunk in chunks)
    return [np.concatenate(output)[: len(batch)] for output in zip(*results, strict=True)]


_OPEN_MODELS: WeakValueDictionary[tuple[str, bytes], OnnxModel] = WeakValueDictionary()


def open_shared_model(
    path: Path,
    provider: Provider,
    thread_count: int,
    labels: tuple[str, ...] | None,
    preprocessing: Preprocessing,
) -> OnnxModel:
    """Classifiers of one file share its sessions, whatever their thresholds."""
    arguments, model_bytes = (
        (path, provider, thread_count, labels, preprocessing),
        path.read_bytes(),
    )
    key = repr(arguments) + compute_external_data_fingerprint(model_bytes, path.parent), model_bytes
    if (model := _OPEN_MODELS.get(key)) is None:
        model = _OPEN_MODELS[key] = OnnxModel(*arguments, model_bytes)
    return model
