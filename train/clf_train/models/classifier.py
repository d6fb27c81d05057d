"""The classifier that is trained, saved and exported."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import torch
from torch import Tensor, nn
from torch.nn import functional

from clf_runtime.errors import OptionError, get_first_line
from clf_runtime.spec import LUMA_WEIGHTS, Task
from clf_runtime.tasks import TASKS
from clf_train.models.custom_model import is_custom_class
from clf_train.models.factory import Normalization, build_backbone


@dataclass(frozen=True)
class ModelConfig:
    """What is required to rebuild a model before its weights are loaded."""

    arch: str
    image_size: int
    class_count: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    hidden_units: int = 0
    dropout: float = 0.0
    patch_layers: tuple[int, ...] = ()
    """Indices of the transformer blocks from which an anomaly model takes patch features."""
    novelty_layers: tuple[str, ...] = ()
    """Backbone layers whose pooled outputs replace the head's input for the novelty scorer."""
    is_fine_tuned: bool = True
    """Whether the backbone was trained. Files before format version 3 do not say."""


def compute_probabilities(logits: Tensor, task: Task) -> Tensor:
    return logits.sigmoid() if TASKS[task].is_multi_label else logits.softmax(dim=1)


class ClassifierModel(nn.Module):
    """Maps normalized images to the tensors that `output_names` lists."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Sequential,
        normalization: Normalization,
        task: Task = "single",
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self.task: Final = task
        self.memory_format: Final = memory_format
        # Do not rename `backbone`, `head` or `novelty`: they prefix the keys in checkpoints.
        self.backbone, self.head = backbone, head
        self.novelty: nn.Module | None = None
        self.novelty_layers: tuple[str, ...] = ()
        self.grad_cam: nn.Module | None = None
        for name, values in zip(("mean", "std"), normalization, strict=True):
            per_channel = (255 * torch.tensor(values, dtype=torch.float32)).expand(3)
            self.register_buffer(name, per_channel.reshape(1, 3, 1, 1).clone(), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def output_layer(self) -> nn.Linear:
        layer = self.head[-1]
        assert isinstance(layer, nn.Linear)
        return layer

    @property
    def output_names(self) -> tuple[str, ...]:
        """These are also the output names of the ONNX graph."""
        optional_outputs = {
            "novelty": self.novelty,
            "heat": self.grad_cam,
            "embedding": self._feature_width,
        }
        return "probabilities", *(name for name, source in optional_outputs.items() if source)

    @property
    def _feature_width(self) -> int:
        """The width of the head's input, or 0 if the backbone is an external classifier."""
        return next((layer.in_features for layer in self.head if isinstance(layer, nn.Linear)), 0)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert `uint8` NHWC to normalized NCHW. Exported graphs begin with the same step."""
        # Broadcasting over whole rows vectorizes, unlike broadcasting over three channels.
        rows = pixels.to(self.device, non_blocking=True).flatten(2).float()
        mean, std = (values.flatten().repeat(pixels.shape[2]) for values in (self.mean, self.std))
        images = rows.sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)
        return images.contiguous(memory_format=self.memory_format)

    def reset_head(self, seed: int) -> None:
        torch.manual_seed(seed)
        for layer in self.head:
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        nn.init.zeros_(self.output_layer.weight)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return compute_probabilities(logits, self.task)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the head's input, concatenated with the pooled `novelty_layers`."""
        features, pooled_features, _ = self._run_backbone(images)
        return torch.cat([features, *pooled_features], dim=1)

    def select_head_input(self, features: Tensor) -> Tensor:
        return features[:, : self._feature_width]

    def select_novelty_input(self, features: Tensor) -> Tensor:
        return features[:, self._feature_width :] if self.novelty_layers else features

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, pooled_features, feature_maps = self._run_backbone(images)
        outputs = [self.compute_probabilities(self.head(features))]
        if self.novelty:
            outputs.append(self.novelty(*(pooled_features or [features])))
        if self.grad_cam:
            outputs.append(self.grad_cam(feature_maps[str(self.grad_cam.layer_name)], outputs[0]))
        if self._feature_width:  # The runtime normalizes it, so the graph gains no operator.
            outputs.append(features)
        return tuple(outputs)

    def _run_backbone(self, images: Tensor) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
        """Return the features, the pooled `novelty_layers`, and the feature maps by layer name."""
        feature_maps: dict[str, Tensor] = {}

        def store_output(name: str, _: nn.Module, __: object, output: Tensor) -> None:
            feature_maps[name] = output

        grad_cam_layers = [str(self.grad_cam.layer_name)] if self.grad_cam else []
        with ExitStack() as hooks:
            for name in (*self.novelty_layers, *grad_cam_layers):
                layer = self.backbone.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(store_output, name)))
            features = self.backbone(images)
        pooled_features = [
            functional.adaptive_avg_pool2d(feature_maps[name], 1).flatten(1)
            for name in self.novelty_layers
        ]
        return features, pooled_features, feature_maps


def build_classifier(
    config: ModelConfig, task: Task, download: bool = False, weights_path: Path | None = None
) -> ClassifierModel:
    # Keep the order in which modules are created: it determines the random initial weights.
    arch, image_size = config.arch, config.image_size
    backbone = build_backbone(arch, image_size, config.class_count, download, weights_path).eval()
    backbone, width = ensure_rgb_input(backbone, image_size, arch)
    hidden_layers: list[nn.Module] = []
    if config.hidden_units:
        hidden_layers = [nn.Linear(width, config.hidden_units), nn.ReLU()]
    output_layer = nn.Linear(config.hidden_units or width, config.class_count)
    head = nn.Sequential(*hidden_layers, nn.Dropout(config.dropout), output_layer)
    # Channels-last is faster, but `view` in a custom network fails on it.
    memory_format = torch.contiguous_format if is_custom_class(arch) else torch.channels_last
    model = ClassifierModel(backbone, head, (config.mean, config.std), task, memory_format)
    model.novelty_layers = config.novelty_layers
    return model.eval()


def ensure_rgb_input(network: nn.Module, image_size: int, name: str) -> tuple[nn.Module, int]:
    """Return `network`, preceded by `Grayscale` if it takes one channel, and its output width."""
    errors = []
    for candidate in (network, nn.Sequential(Grayscale(), network)):
        try:
            with torch.no_grad():
                output = candidate(torch.zeros(2, 3, image_size, image_size))
        except (RuntimeError, AssertionError, ValueError) as error:
            errors.append(get_first_line(error, 120))
            continue
        # A network that flattens with view(-1, n) turns a wrong image size into a larger batch.
        if isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2:
            return candidate, output.shape[1]
        errors.append("it does not return one row per image")
    raise OptionError(
        f"{name} does not run on {image_size}x{image_size} images ({errors[0]}); set --size"
    )


class Grayscale(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images * images.new_tensor(LUMA_WEIGHTS).view(1, 3, 1, 1)).sum(dim=1, keepdim=True)
