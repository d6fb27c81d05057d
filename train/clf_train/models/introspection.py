"""Properties of an arbitrary backbone, inferred from its modules and outputs."""

from typing import Any

import torch
from timm.layers.attention import Attention
from timm.models.mobilenetv3 import MobileNetV3
from torch import nn

_MAX_EARLY_REDUCTION = 8


def list_stages(backbone: nn.Module) -> list[dict[str, Any]]:
    """timm's `feature_info` (the last layer at each resolution), for convolutional networks."""
    layers = dict(backbone.named_modules())
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in layers.values()):
        return []
    return [stage for stage in getattr(backbone, "feature_info", []) if stage["module"] in layers]


def is_transformer(backbone: nn.Module) -> bool:
    return any(isinstance(layer, Attention | nn.MultiheadAttention) for layer in backbone.modules())


def find_novelty_layers(backbone: nn.Module) -> tuple[str, ...]:
    """MobileNet's last layer follows the pooling, and discards what no class needs. Skip it."""
    return ("blocks",) if type(backbone) is MobileNetV3 else ()


def find_early_layers(backbone: nn.Module) -> list[nn.Module]:
    """The high-resolution layers. They transfer to any dataset and cost the most to train."""
    stages = [s for s in list_stages(backbone) if s["reduction"] <= _MAX_EARLY_REDUCTION]
    if not stages:
        return []
    last_name = stages[-1]["module"]
    names = [name for name, _ in backbone.named_modules()]
    preceding = [n for n in names[1 : names.index(last_name)] if not last_name.startswith(f"{n}.")]
    return [backbone.get_submodule(name) for name in (*preceding, last_name)]


@torch.no_grad()
def can_process_size(backbone: nn.Module, image_size: int) -> bool:
    device = next(backbone.parameters()).device
    try:
        output = backbone.eval()(torch.zeros(2, 3, image_size, image_size, device=device))
    except (RuntimeError, AssertionError, ValueError):
        return False
    return len(output) == 2
