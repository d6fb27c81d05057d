"""The anomaly detector: the distance of each image patch to a memory bank of normal patches."""

from pathlib import Path

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from clf_runtime.errors import OptionError
from clf_runtime.spec import ANOMALY_SHARPNESS, InputSpec
from clf_train.models.classifier import ClassifierModel, ModelConfig
from clf_train.models.factory import build_backbone, is_timm_model

PATCH_SIZE = 14
PATCH_LAYERS = (5, 8, 9, 11)
THRESHOLD_BUFFER = "limit"
"""The name of the threshold in the `state_dict`, and of its initializer in the ONNX graph."""

# The image score is the mean distance of this fraction of the patches, the most distant ones.
_TOP_PATCH_FRACTION = 0.01
# A distance common to all patches is more often lighting than a defect, so it is discounted.
_MEAN_DISTANCE_DISCOUNT = 0.5
_MIN_DISTANCE, _MAX_DISTANCE = 1e-4, 2.0


class AnomalyModel(ClassifierModel):
    # Do not rename these buffers: they are `state_dict` keys in checkpoints.
    bank: Tensor
    """Unit-length centroids of normal patches: [layers, channels, codebooks, centroids]."""
    max_mean_distance: Tensor
    """The highest mean patch distance of a training image. See `discount_mean_distance`."""
    limit: Tensor

    def __init__(self, backbone: nn.Module, config: ModelConfig) -> None:
        super().__init__(backbone, nn.Sequential(), (config.mean, config.std), "anomaly")
        self._block_indices = list(config.patch_layers)
        backbone.prune_intermediate_layers(self._block_indices)  # type: ignore[operator]
        self.register_buffer("bank", torch.empty(0))
        self.register_buffer("max_mean_distance", torch.full((1,), _MAX_DISTANCE))
        self.register_buffer(THRESHOLD_BUFFER, torch.ones(1))

    @property
    def output_names(self) -> tuple[str, ...]:
        return "probabilities", "novelty", "heat", "embedding"

    def extract_patch_features(self, images: Tensor) -> Tensor:
        """Return unit-length features of shape [batch, layers, patches, channels]."""
        outputs: list[Tensor] = self.backbone.forward_intermediates(  # type: ignore[operator]
            images, self._block_indices, norm=True, intermediates_only=True, output_fmt="NLC"
        )
        return torch.stack([functional.normalize(output.float(), dim=2) for output in outputs], 1)

    def score_patches(self, patch_features: Tensor) -> Tensor:
        """Return the discounted distances, of shape [batch, patches]."""
        distances = compute_patch_distances(patch_features, self.bank)
        return discount_mean_distance(distances, self.max_mean_distance)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        patch_features = self.extract_patch_features(images)
        distances = self.score_patches(patch_features)
        scores = compute_anomaly_scores(distances)
        log_odds = ANOMALY_SHARPNESS * (scores / self.limit).log()
        probabilities = torch.stack([torch.zeros_like(log_odds), log_odds], dim=1).softmax(dim=1)
        row_count, column_count = (size // PATCH_SIZE for size in images.shape[2:])
        heatmaps = distances.view(-1, row_count, column_count)
        return probabilities, scores, heatmaps, patch_features.mean(dim=(1, 2))


class Version2AnomalyModel(AnomalyModel):
    """Format version 2 sums the layers, and its `bank` has shape [channels, centroids]."""

    def __init__(self, backbone: nn.Module, config: ModelConfig) -> None:
        super().__init__(backbone, config)
        self.register_buffer("max_mean_distance", self.max_mean_distance, persistent=False)

    def extract_patch_features(self, images: Tensor) -> Tensor:
        features = super().extract_patch_features(images)
        return functional.normalize(features.sum(dim=1, keepdim=True), dim=3)

    def score_patches(self, patch_features: Tensor) -> Tensor:
        distances = 1 - (patch_features[:, 0] @ self.bank).amax(dim=2)
        return discount_mean_distance(distances, self.max_mean_distance)


def build_anomaly_model(
    config: ModelConfig,
    input_spec: InputSpec,
    download: bool = False,
    weights_path: Path | None = None,
    model_class: type[AnomalyModel] = AnomalyModel,
) -> AnomalyModel:
    arch = config.arch
    if not (is_timm_model(arch) and f"patch{PATCH_SIZE}_" in arch):
        raise OptionError(
            f"anomaly detection requires a timm ViT with patch{PATCH_SIZE} in its name, got {arch}"
        )
    backbone = build_backbone(
        arch, (input_spec.height, input_spec.width), 0, download, weights_path
    )
    if not isinstance(backbone, VisionTransformer):
        raise OptionError(f"anomaly detection requires a plain vision transformer, got {arch}")
    return model_class(backbone, config).eval()


def restore_anomaly_model(config: ModelConfig, input_spec: InputSpec, bank: Tensor) -> AnomalyModel:
    """Return a model into which the `state_dict` that contains `bank` can be loaded."""
    model_class = Version2AnomalyModel if bank.ndim == 2 else AnomalyModel
    model = build_anomaly_model(config, input_spec, model_class=model_class)
    model.bank = bank
    return model


def compute_patch_distances(patch_features: Tensor, bank: Tensor) -> Tensor:
    """Return the cosine distance to the nearest centroid, averaged over layers and codebooks."""
    # One matrix product per layer, since ONNX Runtime's fast kernels require a 2-D weight.
    similarities = [
        (patch_features[:, layer] @ codebooks.flatten(1)).unflatten(2, codebooks.shape[1:]).amax(3)
        for layer, codebooks in enumerate(bank)
    ]
    return 1 - torch.cat(similarities, dim=2).mean(dim=2)


def discount_mean_distance(distances: Tensor, max_mean_distance: Tensor) -> Tensor:
    """`max_mean_distance` bounds the discount, so that an entirely different part scores high."""
    mean_distances = torch.minimum(distances.mean(dim=1, keepdim=True), max_mean_distance)
    return (distances - _MEAN_DISTANCE_DISCOUNT * mean_distances).clamp(min=_MIN_DISTANCE)


def compute_anomaly_scores(patch_distances: Tensor) -> Tensor:
    top_count = max(1, round(_TOP_PATCH_FRACTION * patch_distances.shape[-1]))
    return patch_distances.topk(top_count, dim=-1).values.mean(dim=-1)
