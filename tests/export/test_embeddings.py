import numpy as np
import pytest

from clf_export import export
from clf_runtime import Classifier
from clf_runtime.errors import ImageDecodeError, ModelError
from clf_train import train
from tests.support import COLORS, make_test_image


def test_embeddings_are_unit_vectors_that_agree_between_precisions(color_dataset):
    exported = export(
        train(color_dataset, arch="convnet", size=24, epochs=3).checkpoint, precision="int8"
    )
    images = [make_test_image(color, seed) for color in COLORS for seed in (0, 1)]
    classifiers = [Classifier(path) for path in (exported.path, exported.best_path)]
    fp32, int8 = (np.stack(list(map(item.compute_embedding, images))) for item in classifiers)
    assert fp32.dtype == int8.dtype == np.float32 and fp32.ndim == 2
    assert np.linalg.norm(int8, axis=1) == pytest.approx(1, abs=1e-5)
    assert (fp32 * int8).sum(axis=1).min() > 0.99
    assert (int8 @ int8.T - np.eye(6)).argmax(axis=1).tolist() == [1, 0, 3, 2, 5, 4]
    assert np.array_equal(classifiers[0].compute_embedding(images[0][..., ::-1], bgr=True), fp32[0])
    with pytest.raises(ImageDecodeError, match="missing"):
        classifiers[0].compute_embedding("missing.png")


def test_file_without_embedding_says_to_export_again(classifier):
    with pytest.raises(ModelError, match="export that again"):
        classifier.compute_embedding(make_test_image("red"))
