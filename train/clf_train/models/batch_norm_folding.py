"""Folding frozen batch normalization into the preceding convolution, while gradients still flow.

On a CPU, normalizing the activations takes a fifth of a training step. Scaling the convolution's
weights instead gives the same outputs and gradients.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise

from timm.layers.norm_act import BatchNormAct2d
from timm.models.mobilenetv3 import MobileNetV3
from torch import Tensor, nn


@contextmanager
def fold_batch_norms(backbone: nn.Module) -> Iterator[None]:
    """Within this context, each batch norm is folded whenever it is in eval mode."""
    with ExitStack() as patches:
        for convolution, norm in _find_layer_pairs(backbone):
            for layer, forward in ((convolution, _run_convolution), (norm, _run_norm)):
                vars(layer)["forward"] = partial(forward, convolution, norm)
                patches.callback(delattr, layer, "forward")
        yield


def _find_layer_pairs(backbone: nn.Module) -> Iterator[tuple[nn.Conv2d, BatchNormAct2d]]:
    """In timm's MobileNets, a batch norm is the only consumer of the sibling that precedes it."""
    if type(backbone) is not MobileNetV3 or next(backbone.parameters()).device.type != "cpu":
        return
    for module in backbone.modules():
        for convolution, norm in pairwise(module.children()):
            if type(convolution) is nn.Conv2d and type(norm) is BatchNormAct2d:
                yield convolution, norm


def _run_convolution(convolution: nn.Conv2d, norm: BatchNormAct2d, inputs: Tensor) -> Tensor:
    weight, bias = convolution.weight, convolution.bias
    if not norm.training:
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        offset = -norm.running_mean if bias is None else bias - norm.running_mean
        weight, bias = weight * scale.view(-1, 1, 1, 1), norm.bias + scale * offset
    outputs: Tensor = convolution._conv_forward(inputs, weight, bias)
    return outputs


def _run_norm(_: nn.Conv2d, norm: BatchNormAct2d, inputs: Tensor) -> Tensor:
    outputs: Tensor = (
        BatchNormAct2d.forward(norm, inputs) if norm.training else norm.act(norm.drop(inputs))
    )
    return outputs
