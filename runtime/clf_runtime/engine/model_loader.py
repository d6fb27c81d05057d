"""Selection of the precision and the provider when the user leaves them open."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from clf_runtime.engine import providers
from clf_runtime.engine.nvidia_driver import has_nvidia_driver
from clf_runtime.engine.onnx_model import OnnxModel
from clf_runtime.engine.providers import CPU, CUDA, Provider
from clf_runtime.errors import DeviceError, ModelError, OptionError
from clf_runtime.file_io import PathLike, compute_sha256
from clf_runtime.model_store import ModelStore, find_model_file
from clf_runtime.spec import SPEC_KEY, Device, ModelSpec

logger = logging.getLogger("edgeclf")

ModelOpener = Callable[[Path, Provider], OnnxModel]


def load_model(
    name: PathLike | None, device: Device, provider_text: str | None, open_model: ModelOpener
) -> OnnxModel:
    if device not in get_args(Device):
        raise OptionError(f"device must be auto, cpu or cuda, got {device!r}")
    if provider_text and device != "auto":
        raise OptionError(f"give --device or --provider, not both; got --device {device}")
    path = find_model_file(name)
    provider = CUDA if device == "cuda" else CPU
    if provider_text:
        provider = providers.parse_provider(provider_text)
    if provider != CPU:
        providers.require_provider(provider)
    int8_model, is_fp32_usable = (None, True) if name else _load_int8_model(path, open_model)
    if provider != CPU:
        if int8_model and not is_fp32_usable:
            raise ModelError(f"{provider.name} needs the FP32 file of {int8_model.path}; copy it")
        return open_model(path, provider)
    if is_fp32_usable and device == "auto" and not provider_text and _might_have_cuda():
        try:
            providers.require_provider(CUDA)
            return open_model(path, CUDA)
        except DeviceError as error:
            logger.warning("using the CPU: %s", error)
    return int8_model or open_model(path, CPU)


def log_model_info(model: OnnxModel) -> None:
    """Log the model in use, and warn if its checkpoint has been retrained since the export."""
    logger.info("using %s (%s) on %s", model.path, model.spec.precision, model.provider.name)
    path = ModelStore(model.path).checkpoint_path
    is_newer = path.is_file() and path.stat().st_mtime > model.path.stat().st_mtime
    if is_newer and model.spec.checkpoint_sha256 not in ("", compute_sha256(path)):
        logger.warning("%s is newer than this model; run clf-export to use it", path)


def _might_have_cuda() -> bool:
    return CUDA.name in providers.list_available_providers() or has_nvidia_driver()


def _load_int8_model(path: Path, open_model: ModelOpener) -> tuple[OnnxModel | None, bool]:
    """Return the INT8 model beside `path` if it is current, and whether `path` is current.

    Of two files with different checkpoints or targets, the newer one is current.
    """
    int8_path = ModelStore(path).get_onnx_path("int8")
    if int8_path == path or not int8_path.is_file():
        return None, True
    try:
        model = open_model(int8_path, CPU)
    except ModelError as error:
        logger.warning("not using %s", error)
        return None, True
    try:
        session = providers.create_session(path.read_bytes(), CPU, 1, optimize=False)
        spec_text = session.get_modelmeta().custom_metadata_map.get(SPEC_KEY)
        spec = ModelSpec.from_json(spec_text) if spec_text else None
    except ModelError as error:
        logger.warning("not using %s: %s", path, error)
        return model, False
    is_same_checkpoint = spec and spec.checkpoint_sha256 == model.spec.checkpoint_sha256
    if spec and is_same_checkpoint and _list_target_flags(spec) == _list_target_flags(model.spec):
        return model, True
    is_int8_newer = int8_path.stat().st_mtime_ns > path.stat().st_mtime_ns
    old_path, new_path = (path, int8_path) if is_int8_newer else (int8_path, path)
    difference = "has other targets" if is_same_checkpoint else "from another checkpoint"
    logger.warning("not using %s: %s is newer, and %s", old_path, new_path, difference)
    return (model, False) if is_int8_newer else (None, True)


def _list_target_flags(spec: ModelSpec) -> list[str]:
    return [target.format_flag() for target in spec.targets]
