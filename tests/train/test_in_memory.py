from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import clf_export
import clf_train
from clf_runtime import Classifier, ClfError
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.images.decode import decode_image, read_samples
from clf_train.data.in_memory import cache_dataset
from tests.support import COLORS, create_color_dataset, encode_image, make_test_image, save_image
from tests.train.support import QUICK

IMAGE = make_test_image("red")


def read_cached_samples(data, group_column=None):
    return read_dataset(cache_dataset(data, lambda *_: None), group_column).samples


def test_model_trained_on_arrays_exports_to_int8():
    pairs = [(make_test_image(color, seed), color) for color in COLORS for seed in range(60)]
    trained = clf_train.train(pairs, **QUICK)
    clf_export.export(trained.checkpoint, precision="int8")
    classifier = Classifier("models/model.int8.onnx")
    assert [classifier.predict(make_test_image(color, 99)).label for color in COLORS] == [*COLORS]


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        Image.fromarray,
        encode_image,
        to_tensor,
        lambda image: image / 255,
        lambda image: save_image(Path("a.png"), image),
    ],
)
def test_each_image_type_is_cached_without_loss(convert):
    (sample,) = read_cached_samples([(convert(IMAGE), "a")])
    assert np.array_equal(decode_image(sample.path), IMAGE)


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]])
def test_16_bit_samples_are_kept(image):
    samples = image.astype(np.uint16) * 4
    assert np.array_equal(read_samples(read_cached_samples([(samples, 0)])[0].path), samples)


def test_labels_are_kept_as_text():
    labels = ["../a|b", "train", "NA", np.int64(7), torch.tensor(8)]
    samples = read_cached_samples([(IMAGE, label) for label in labels])
    assert [sample.label for sample in samples] == ["../a|b", "train", "NA", "7", "8"]


def test_lists_of_labels_make_a_multi_label_dataset():
    samples = read_cached_samples([(IMAGE, ["a", "b"]), (IMAGE, ("c", "a")), (IMAGE, [])])
    assert [sample.labels for sample in samples] == [("a", "b"), ("a", "c"), ()]


def test_torchvision_subsets_have_their_class_names_and_splits():
    dataset = ImageFolder(create_color_dataset(Path("d"), 1))
    splits = {"train": torch.utils.data.Subset(dataset, [0, 2]), "validation": dataset}
    assert [(sample.split, sample.label) for sample in read_cached_samples(splits)] == [
        ("train", "blue"),
        ("train", "red"),
        *(("val", color) for color in COLORS),
    ]


class HuggingFaceDataset(list):
    """The members of `datasets.Dataset` that training uses."""

    def __init__(self, rows, features):
        super().__init__(rows)
        self.features, self.column_names = features, list(features)

    def with_format(self, format_name):
        return map(dict, self)


def test_hugging_face_dataset_has_its_class_names_and_groups():
    rows = [{"image": IMAGE, "kind": label, "site": "north"} for label in (1, 0, -1)]
    features = {"image": None, "kind": SimpleNamespace(names=["dog", "cat"]), "site": None}
    samples = read_cached_samples(HuggingFaceDataset(rows, features), "site")
    assert [(sample.label, sample.group) for sample in samples] == [
        ("cat", "north"),
        ("dog", "north"),
    ]


def test_only_equal_data_shares_a_cache_entry():
    datasets = [[(IMAGE, "a")], [(IMAGE.copy(), "a")], [(IMAGE, "b")], [(IMAGE[::-1], "a")]]
    paths = [cache_dataset(data, lambda *_: None) for data in datasets]
    assert paths[0] == paths[1] and len(set(paths)) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *(
            (data, r"a path, a sequence of \(image, label\) pairs.*Hugging Face Dataset")
            for data in (7, None, [], b"d", iter([]), {"a": 1}, [IMAGE], np.zeros((2, 8, 8, 3)))
        ),
        ([(IMAGE, 0), (3, 0)], "item 1 .*image must be a path, bytes, PIL image or array"),
        ([(IMAGE, 0.5)], "label must be a string"),
        ([(IMAGE, [0, 1, 0])], "one-hot"),
        ([(to_tensor(IMAGE) - 0.5, 0)], "remove Normalize"),
        ([("missing.jpg", 0)], "cannot read missing.jpg"),
    ],
)
def test_unsupported_data_raises_an_error_naming_the_cause(data, message):
    with pytest.raises(ClfError, match=message):
        clf_train.train(data)


def test_export_refuses_data_that_is_not_a_path():
    with pytest.raises(ClfError, match="data must be a path, got list"):
        clf_export.export(data=[(IMAGE, 0)])


@pytest.mark.parametrize(
    ("keywords", "options"),
    [(clf_train.TrainKeywords, clf_train.Options), (clf_export.ExportKeywords, clf_export.Options)],
)
def test_typed_keywords_match_the_options(keywords, options):
    assert get_type_hints(keywords) == get_type_hints(options)
