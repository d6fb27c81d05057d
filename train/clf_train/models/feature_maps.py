"""Access to the last spatial feature map of an arbitrary backbone."""

from contextlib import ExitStack
from functools import partial

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from clf_train.models.introspection import is_transformer


@torch.no_grad()
def find_feature_map_layer(backbone: nn.Module, images: Tensor) -> str | None:
    """Return the name of the last layer whose output has a spatial layout, if there is one."""
    if is_transformer(backbone):
        return "norm" if isinstance(backbone, VisionTransformer) else None
    layer_names: list[str] = []

    def record_layer(name: str, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[2:]) > 1:
            layer_names.append(name)

    with ExitStack() as hooks:
        for name, layer in backbone.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(record_layer, name)))
        backbone.eval()(images)
    return layer_names[-1] if layer_names else None


def run_with_feature_map(
    backbone: nn.Module, layer_name: str, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the backbone's features, and the output of `layer_name` in NCHW order."""
    outputs: list[Tensor] = []
    layer = backbone.get_submodule(layer_name)
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
        features = backbone(images)
    if isinstance(backbone, VisionTransformer):
        patch_tokens = outputs[-1][:, backbone.num_prefix_tokens :]
        return features, patch_tokens.mT.unflatten(2, backbone.patch_embed.grid_size)
    return features, outputs[-1]
