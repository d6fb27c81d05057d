"""The loss that matches a student's features and feature map to a teacher's."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from clf_train.data.sampling import Indices
from clf_train.models.classifier import ClassifierModel
from clf_train.models.feature_maps import find_feature_map_layer, run_with_feature_map

# Relative to the classification loss.
_FEATURE_WEIGHT, _MAP_WEIGHT = 2.0, 4.0


class TeacherOutputs(NamedTuple):
    """For unaugmented images."""

    features: Tensor
    maps: Tensor | None

    def select_rows(self, rows: Indices) -> "TeacherOutputs":
        return TeacherOutputs(self.features[rows], None if self.maps is None else self.maps[rows])


class DistillationLoss(nn.Module):
    """Cosine losses through linear projections, which are discarded after training."""

    def __init__(self, model: ClassifierModel, image_size: int, outputs: TeacherOutputs) -> None:
        super().__init__()
        images = torch.zeros(2, 3, image_size, image_size, device=model.device)
        self._layer_name: str | None = None
        self.projection = nn.Linear(model.output_layer.in_features, outputs.features.shape[1])
        if outputs.maps is not None and (name := find_feature_map_layer(model.backbone, images)):
            _, feature_map = run_with_feature_map(model.backbone.eval(), name, images)
            self._layer_name = name
            self.map_projection = nn.Conv2d(feature_map.shape[1], outputs.maps.shape[1], 1)

    def forward(
        self, model: ClassifierModel, images: Tensor, outputs: TeacherOutputs, coordinates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the input of the model's output layer, and the loss."""
        if self._layer_name and outputs.maps is not None:
            features, feature_map = run_with_feature_map(model.backbone, self._layer_name, images)
            targets = warp_maps(outputs.maps.to(images), coordinates.to(images), feature_map.shape)
            map_loss = _compute_cosine_loss(self.map_projection(feature_map), targets)
        else:
            features, map_loss = model.backbone(images), images.new_zeros(())
        features = model.head[:-1](features)
        feature_loss = _compute_cosine_loss(self.projection(features), outputs.features.to(images))
        return features, _FEATURE_WEIGHT * feature_loss + _MAP_WEIGHT * map_loss


def warp_maps(maps: Tensor, coordinates: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sample `maps` at the source position of each cell of a map of NCHW `shape`."""
    grid = functional.interpolate(coordinates, shape[2:], mode="bilinear")
    return functional.grid_sample(
        maps, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


def _compute_cosine_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (1 - functional.cosine_similarity(outputs.float(), targets.float())).mean()
