import shutil
from pathlib import Path

import pytest

from clf_train import train


@pytest.fixture(scope="module")
def trained_checkpoint_path(color_dataset, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("trained") / "model.pth"
    return train(color_dataset, arch="convnet", size=24, epochs=5, out=output_path).checkpoint


@pytest.fixture
def checkpoint_path(trained_checkpoint_path):
    return Path(shutil.copy(trained_checkpoint_path, "model.pth"))
