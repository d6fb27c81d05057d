import pytest
import timm
import torch
from torch.nn import functional

from clf_train.models.batch_norm_folding import fold_batch_norms


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("arch", ["mobilenetv4_conv_small", "mobilenetv3_small_050"])
def test_folding_preserves_outputs_and_gradients(arch, is_training, monkeypatch):
    torch.manual_seed(0)
    backbone, images = timm.create_model(arch, num_classes=0), torch.randn(4, 3, 32, 32)
    for parameter in backbone.parameters():
        parameter.data *= 0.5 + torch.rand_like(parameter)
    backbone(images)  # Changes the running statistics.
    calls, batch_norm = [], functional.batch_norm
    monkeypatch.setattr(functional, "batch_norm", lambda *a: calls.append(a) or batch_norm(*a))

    def run_step():
        calls.clear()
        outputs = backbone.train(is_training)(images)
        gradients = torch.autograd.grad(outputs.square().sum(), list(backbone.parameters()))
        return outputs, torch.cat([gradient.flatten() for gradient in gradients]), len(calls)

    *expected_tensors, norm_count = run_step()
    with fold_batch_norms(backbone):
        *actual_tensors, folded_norm_count = run_step()
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert folded_norm_count == norm_count if is_training else folded_norm_count <= 1
    assert run_step()[2] == norm_count > 30
