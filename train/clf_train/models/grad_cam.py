"""Class activation maps for any model that ends in global average pooling.

Each channel of the last feature map has one weight per class: the gradient of that class's logit,
on images of the class. This is Grad-CAM (Selvaraju et al., 2017) with precomputed gradients, so a
map costs one small matrix product and no backward pass.
"""

import torch
from torch import Tensor, nn

from clf_runtime.images.decode import Pixels
from clf_runtime.tasks import TASKS
from clf_train.models.classifier import ClassifierModel
from clf_train.models.feature_maps import find_feature_map_layer
from clf_train.models.introspection import is_transformer

GRAD_CAM_IMAGE_COUNT = 64
# Gives a gradient to a class that none of the sampled images belongs to.
_MIN_IMAGE_WEIGHT = 0.01


class GradCam(nn.Module):
    weights: Tensor

    def __init__(self, layer_name: str, weights: Tensor) -> None:
        super().__init__()
        self.layer_name = layer_name
        scaled_weights = weights / (weights.abs().amax(dim=1, keepdim=True) + 1e-20)
        self.register_buffer("weights", scaled_weights.half(), persistent=False)

    def forward(self, feature_map: Tensor, probabilities: Tensor) -> Tensor:
        """Return the activation map of each image's most probable class."""
        class_weights = self.weights[probabilities.argmax(dim=1)].float()
        heatmaps = feature_map.permute(0, 2, 3, 1).flatten(1, 2) @ class_weights[..., None]
        return heatmaps.view(-1, *feature_map.shape[2:])


def add_grad_cam(model: ClassifierModel, pixels: Pixels) -> None:
    """Set `model.grad_cam`, which is None unless the model ends in global average pooling."""
    model.grad_cam = None
    if is_transformer(model.backbone):
        return
    images = model.eval().normalize_pixels(torch.tensor(pixels))
    if (layer_name := find_feature_map_layer(model.backbone, images[:1])) is None:
        return
    feature_maps: list[Tensor] = []

    def detach_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
        feature_maps.append(output.detach().requires_grad_())
        return feature_maps[-1].clone()  # The next layer may operate in place.

    model.requires_grad_(False)
    with model.backbone.get_submodule(layer_name).register_forward_hook(detach_output):
        logits = model.head(model.backbone(images))
    if not logits.requires_grad:
        return
    image_weights = model.compute_probabilities(logits).detach().T + _MIN_IMAGE_WEIGHT
    if not TASKS[model.task].is_multi_label:  # Softmax ignores a shift common to all logits.
        logits = logits - logits.mean(dim=1, keepdim=True)
    channel_weights = []
    for class_logits, weights in zip(logits.T, image_weights, strict=True):
        (gradient,) = torch.autograd.grad(
            class_logits @ weights, feature_maps[-1], retain_graph=True
        )
        if not torch.allclose(gradient, gradient[..., :1, :1], rtol=1e-3, atol=1e-9):
            return
        channel_weights.append(gradient[..., 0, 0].sum(dim=0))
    model.grad_cam = GradCam(layer_name, torch.stack(channel_weights))
