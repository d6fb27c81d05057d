"""Out-of-distribution score: the squared Mahalanobis distance to the nearest class centroid.

Features are L2-normalized. Along each principal direction of the training features, a difference is
weighted by the inverse within-class variance. All other directions have weight 1 and are not
stored, which keeps the model small.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from clf_train.models.state_dict import StateDict

_MAX_DIRECTIONS = 192
_EPSILON = 1e-6
# Keeps rounding error negligible where the directions explain the whole feature vector.
_SCORE_FLOOR = 1e-3


class MahalanobisScorer(nn.Module):
    """The distance is expanded into few operators, since each costs as much as a small layer."""

    # Do not rename these buffers: checkpoints store them as `novelty.*`.
    directions: Tensor
    shrinkage: Tensor
    centres: Tensor
    offsets: Tensor

    def __init__(self, buffers: StateDict) -> None:
        super().__init__()
        for name in ("directions", "shrinkage", "centres", "offsets"):
            self.register_buffer(name, buffers[name].float().contiguous())

    @classmethod
    def from_features(
        cls, features: Tensor, class_indices: Tensor, whitening_exponent: float = 1.0
    ) -> "MahalanobisScorer":
        """`whitening_exponent` goes from the Euclidean distance at 0 to full whitening at 1."""
        points = functional.normalize(features.double())
        sample_count, width = points.shape
        rank = max(1, min(_MAX_DIRECTIONS, width // 4, sample_count // 4))
        directions = torch.linalg.eigh(points.T @ points)[1][:, -rank:]
        projected = points @ directions
        residuals = (1 - projected.square().sum(dim=1)).clamp(min=_EPSILON)
        residual_variance = residuals.mean() / max(1, width - rank)
        classes, centroid_indices = class_indices.unique(return_inverse=True)
        centroids = torch.stack(
            [projected[class_indices == index].mean(dim=0) for index in classes]
        )
        deviations = projected - centroids[centroid_indices]
        variances, axes = torch.linalg.eigh(deviations.T @ deviations / sample_count)
        weights = (residual_variance / variances.clamp(min=residual_variance)) ** whitening_exponent
        centroids = centroids @ axes
        return cls(
            {
                "directions": directions @ axes,
                "shrinkage": (weights - 1)[:, None],
                "centres": -2 * (centroids * weights).T,
                "offsets": 1 + _SCORE_FLOOR + centroids.square() @ weights,
            }
        )

    def forward(self, features: Tensor) -> Tensor:
        projected = features @ self.directions / (features.norm(dim=1, keepdim=True) + _EPSILON)
        quadratic_term = (projected * projected) @ self.shrinkage
        distances: Tensor = torch.addmm(self.offsets, projected, self.centres) + quadratic_term
        return distances.amin(dim=1).clamp(min=_SCORE_FLOOR / 2)
