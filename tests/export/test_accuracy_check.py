from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from clf_export.parity import SampleOutputs
from clf_export.quantization.accuracy_check import PairedOutputs, check_accuracy
from clf_export.samples import AugmentedBatches
from clf_runtime.spec import InputSpec
from clf_train.data.dataset import NO_LABEL


def create_outputs(count, regression_count, confidence=0.51, class_index=0):
    expected = np.tile([confidence, 1 - confidence], (count, 1))
    actual = np.r_[expected[:regression_count, ::-1], expected[regression_count:]]
    outputs = (SampleOutputs(values, None, ()) for values in (actual, expected))
    return PairedOutputs(*outputs, np.full(count, class_index))


@pytest.mark.parametrize(
    ("validation_loss", "batch_loss", "is_accepted", "evidence"),
    [
        (3, 5, False, "loses 1.02 points of accuracy on 271 validation and 1500 augmented"),
        (3, 0, True, "loses 0.39 points of accuracy on 271 validation and 500 augmented"),
        (5, 0, True, "loses 0.39 points of accuracy on 271 validation and 1000 augmented"),
        (0, 0, True, "on 271 validation and 500 augmented"),
        (0, 50, False, "on 271 validation and 500 augmented"),
        (12, 0, False, "on 271 validation and 0 augmented"),
    ],
)
def test_measured_loss_decides_on_enough_inputs(validation_loss, batch_loss, is_accepted, evidence):
    batches = [create_outputs(500, batch_loss)] * 6
    result = check_accuracy(create_outputs(271, validation_loss), batches)
    assert result.is_accepted == is_accepted and evidence in result.evidence


def test_lucky_batch_does_not_end_the_check_if_confident_predictions_changed():
    lucky_batch = create_outputs(500, 10, confidence=0.99)
    lucky_batch.class_indices[:5] = 1  # Five changes are gains, which cancel the losses.
    batches = [lucky_batch, *[create_outputs(500, 10, confidence=0.99)] * 5]
    assert not check_accuracy(create_outputs(271, 0), batches).is_accepted


@pytest.mark.parametrize(("confidence", "is_accepted"), [(0.51, True), (0.99, False)])
def test_unlabeled_images_use_the_expected_loss(confidence, is_accepted):
    outputs = create_outputs(500, 10, confidence, NO_LABEL)
    result = check_accuracy(outputs, [outputs])
    assert result.is_accepted == is_accepted and "no class labels" in result.evidence


def test_augmented_images_keep_the_color_that_defines_their_class(tmp_path):
    Image.new("RGB", (32, 32), (200, 30, 30)).save(path := tmp_path / "red.png")
    source = SimpleNamespace(spec=SimpleNamespace(input=InputSpec(32, 32)), model=torch.nn.ReLU())
    samples = SimpleNamespace(paths=[path], class_indices=np.zeros(1, int))
    ((images, _),) = AugmentedBatches(source, samples)
    red, green, blue = np.mean(images, axis=(1, 2)).T
    assert np.all(red > np.maximum(green, blue))
