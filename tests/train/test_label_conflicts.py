import shutil
from pathlib import Path

import pytest

from clf_runtime.errors import DataError
from clf_train import train
from tests.support import create_color_dataset
from tests.train.support import QUICK


def test_copied_class_directory_stops_training():
    create_color_dataset(Path("d"), 10)
    shutil.copytree("d/red", "d/red - Copy")
    with pytest.raises(DataError, match="10 of 30 distinct images have conflicting labels"):
        train("d", **QUICK)
