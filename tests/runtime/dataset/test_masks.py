from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from tests.runtime.dataset.support import (
    create_image_directories,
    get_case_texts,
    read_assignments,
    read_class_splits,
)
from tests.support import make_test_image, save_image


def create_masks(directory, template="{}.png", value=255):
    for index in range(3):
        save_image(Path(directory, template.format(index)), np.tri(16, dtype=np.uint8) * value)


def count_class_splits(source):
    return Counter(read_assignments(source).values())


def test_anomalib_folder_trains_on_normal_images_and_tests_on_both_kinds():
    create_image_directories("d/good", image_count=20)
    create_image_directories("d/NG/crack")
    create_masks("d/mask/crack")
    assert count_class_splits("d") == {
        ("good", "train"): 16,
        ("good", "test"): 4,
        ("NG", "test"): 3,
    }
    assert len(get_case_texts(read_dataset("d"), "masks")) == 3


def test_anomalib_normal_test_directory_is_not_a_class():
    create_image_directories("d/normal", "d/normal_test", "d/abnormal")
    assert read_class_splits("d") == [("abnormal", "test"), ("normal", "test"), ("normal", "train")]


@pytest.mark.parametrize(
    ("image_directory", "mask_directory", "template"),
    [
        ("d/{}", "d/ground_truth/{}", "{}.png"),
        ("d/images/{}", "d/masks/{}", "{}.png"),
        ("d/{}/images", "d/{}/masks", "{}.png"),
        ("d/{}", "d/{}", "{}_mask.png"),
    ],
)
def test_masks_are_neither_classes_nor_samples(image_directory, mask_directory, template):
    for name in ("normal", "tumor"):
        create_image_directories(image_directory.format(name))
        create_masks(mask_directory.format(name), template)
    assert count_class_splits("d") == {("normal", "train"): 3, ("tumor", "train"): 3}


def test_photographs_in_a_directory_named_mask_are_a_class():
    for name in ("mask", "no_mask", "normal"):
        save_image(Path(f"d/{name}/0.png"), make_test_image("red"))
    assert [label for label, _ in read_class_splits("d")] == ["mask", "no_mask", "normal"]


def test_segmentation_dataset_is_refused():
    create_image_directories("d/images")
    create_masks("d/masks")
    with pytest.raises(DataError, match="detection or segmentation"):
        read_dataset("d")


@pytest.mark.parametrize("source", ["d/nut", "d/nut/image_anno.csv", "d/nut/Data"])
def test_visa_defect_types_are_one_anomalous_class(source):
    create_image_directories("d/nut/Data/Images/Normal", image_count=20)
    create_image_directories("d/nut/Data/Images/Anomaly")
    create_masks("d/nut/Data/Masks/Anomaly", value=2)
    rows = [f"nut/Data/Images/Normal/{index}.jpg,normal," for index in range(20)]
    rows += [
        f"nut/Data/Images/Anomaly/{index}.jpg,{label},nut/Data/Masks/Anomaly/{index}.png"
        for index, label in enumerate(["dent", '"dent,scratch"', "scratch"])
    ]
    Path("d/nut/image_anno.csv").write_text("\n".join(["image,label,mask", *rows]))
    counts = {(label.lower(), split): n for (label, split), n in count_class_splits(source).items()}
    assert counts == {("normal", "train"): 16, ("normal", "test"): 4, ("anomaly", "test"): 3}
