import itertools
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.errors import DataError
from clf_runtime.images.resize import load_image, resize_to_input
from clf_train.augmentation.variants import create_unaugmented_variants, read_variants
from clf_train.data.audit import audit_dataset
from clf_train.data.builder import read_training_manifest
from clf_train.data.display_names import read_display_names, resolve_display_names
from clf_train.data.image_cache import load_without_upscaling
from clf_train.data.image_statistics import compute_image_statistics
from clf_train.data.near_duplicates import find_near_duplicate_groups
from clf_train.data.split import select_validation_groups, select_validation_indices
from clf_train.report.validation_scope import describe_validation_limit
from tests.support import (
    create_color_dataset,
    encode_image,
    make_test_image,
    save_image,
    write_video,
)
from tests.train.support import INPUT_SPEC, create_image_cache, ignore_progress, load_dataset


def load_runtime_input(path):
    return resize_to_input(load_image(path, INPUT_SPEC), INPUT_SPEC)


def get_audit_cases(dataset, key_prefix):
    (issue,) = (issue for issue in audit_dataset(dataset, {}) if issue.key.startswith(key_prefix))
    return [case.text for case in issue.cases]


@pytest.mark.parametrize(
    "split_directories",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "TESTING"),
        ("x/seg_train/seg_train", "x/valid", "x/test_set"),
    ],
)
def test_common_split_directory_names_are_detected(split_directories):
    for count, directory in enumerate(split_directories, 2):
        create_color_dataset(Path("d", directory), count, seed=count)
    dataset = load_dataset("d")
    splits = (dataset.train_indices, dataset.val_indices, dataset.test_indices)
    assert list(map(len, splits)) == [6, 9, 12]


def test_class_named_train_is_not_a_split():
    create_color_dataset(Path("d"), 5, class_names=("bus", "train"))
    assert load_dataset("d").class_names == ("bus", "train")


def test_classes_are_in_natural_order_without_special_directories():
    create_color_dataset(Path("d"), 5, class_names=("10", "2/nested", "100"))
    create_color_dataset(
        Path("d"), 5, class_names=(".ipynb_checkpoints", "__MACOSX", "_unlabelled")
    )
    assert load_dataset("d").class_names == ("2", "10", "100")


def test_validation_classes_are_matched_to_training_classes_by_name():
    create_color_dataset(Path("d/train"), 5, class_names=("b", "c"))
    create_color_dataset(Path("d/valid"), 2, seed=1, class_names=("a", "C"))
    dataset = load_dataset("d")
    assert dataset.class_indices[dataset.val_indices].tolist() == [0, 1, 1]
    untrained_key = "Classes with no training picture: the model learns 2 of 3"
    assert get_audit_cases(dataset, untrained_key) == ["a (2)"]


def test_class_without_validation_images_gets_an_automatic_split():
    create_color_dataset(Path("d/train"), 10, class_names=("a", "b"))
    save_image(Path("d/train/c/0.png"), make_test_image("blue", 77))
    for seed in range(3):
        save_image(Path(f"d/val/a/{seed}.png"), make_test_image("red", 100 + seed))
    dataset = load_dataset("d")
    assert dataset.count_per_class(dataset.train_indices) == [10, 8, 1]
    assert dataset.count_per_class(dataset.val_indices) == [3, 2, 0]
    assert get_audit_cases(dataset, "Classes missing from validation") == ["c"]


def test_audit_reports_each_issue_without_modifying_files():
    def read_files():
        return {path: path.read_bytes() for path in Path("d").rglob("*.*")}

    create_color_dataset(Path("d/train"), 12)
    create_color_dataset(Path("d/test"), 1, seed=1)
    Path("d/train/empty").mkdir()
    save_image(Path("d/train/tiny/0.png"), make_test_image("red", 77))
    Path("d/train/red/truncated.jpg").write_bytes(
        encode_image(make_test_image("red"), "JPEG")[:-200]
    )
    shutil.copy("d/train/red/0.png", "d/train/blue/copy.png")
    shutil.copy("d/train/green/0.png", "d/test/green/copy.png")
    original_files = read_files()
    dataset = load_dataset("d")
    assert get_audit_cases(dataset, "Unreadable") == [
        "d/train/red/truncated.jpg: the JPEG is truncated"
    ]
    assert get_audit_cases(dataset, "Empty") == ["d/train/empty"]
    assert get_audit_cases(dataset, "Classes with fewer") == ["tiny (1)"]
    assert "blue/copy.png" in get_audit_cases(dataset, "One picture under two labels")[0]
    assert "d/test/green/copy.png and d/train/green/0.png" in get_audit_cases(dataset, "Held-out")
    assert len(dataset.train_indices) + len(dataset.val_indices) == 38
    assert read_files() == original_files


def test_near_duplicates_stay_in_one_split():
    for color in ("red", "blue"):
        for frame in range(60):
            save_image(
                Path(f"d/{color}/{frame}.png"), make_test_image(color, frame % 12) + frame // 12
            )
    dataset = load_dataset("d")
    train_scenes, val_scenes = (
        {
            (path.parent, int(path.stem) % 12)
            for path in np.array(dataset.image_cache.paths)[indices]
        }
        for indices in (dataset.train_indices, dataset.val_indices)
    )
    assert val_scenes and not train_scenes & val_scenes and not dataset.divided_classes


def test_fixed_camera_images_are_split_contiguously_with_a_warning():
    for color in ("red", "blue"):
        for frame in range(10):
            save_image(Path(f"d/{color}/{frame}.png"), make_test_image(color) + frame)
    dataset = load_dataset("d")
    val_stems = [dataset.image_cache.paths[index].stem for index in dataset.val_indices]
    assert val_stems == ["0", "1", "0", "1"]
    assert get_audit_cases(dataset, "Classes whose pictures are all alike") == ["blue", "red"]


def test_near_duplicates_are_grouped_across_distant_indices():
    thumbnails = np.random.default_rng(0).integers(0, 250, (3000, 768), np.uint8)
    group_ids = find_near_duplicate_groups(np.r_[thumbnails, thumbnails + 3])
    assert (group_ids[:3000] == group_ids[3000:]).all() and len(set(group_ids)) == 3000


@given(st.lists(st.integers(0, 8), min_size=2, max_size=60))
def test_validation_split_divides_only_oversized_duplicate_groups(group_ids):
    group_ids = np.array(group_ids)
    split_keys = np.random.default_rng(0).random(len(group_ids))
    val_indices, _ = select_validation_indices(
        group_ids, [None] * len(group_ids), split_keys, split_keys >= 0, 0.2
    )
    assert 0 < len(val_indices) < len(group_ids)
    for divided_id in set(group_ids[val_indices]) & set(np.delete(group_ids, val_indices)):
        assert (group_ids == divided_id).mean() > 0.3


def test_validation_split_is_stable_under_dataset_edits():
    def read_validation_files():
        dataset = load_dataset("d")
        return {dataset.image_cache.paths[index].read_bytes() for index in dataset.val_indices}

    def add_images(seeds):
        for seed in seeds:
            noise = np.random.default_rng(seed).integers(0, 255, (8, 8, 3), np.uint8)
            save_image(Path(f"d/{seed % 4}/{seed}.png"), noise)

    add_images(range(1200))
    original_files = read_validation_files()
    add_images(range(1200, 1350))
    for seed in range(0, 40, 4):
        Path(f"d/0/{seed}.png").rename(f"d/1/moved-{seed}.png")
        Path(f"d/2/{seed + 2}.png").unlink()
    assert len(original_files & read_validation_files()) >= 0.9 * len(original_files)


def test_only_oversized_videos_are_divided_by_time():
    for color, video_count in (("red", 1), ("blue", 8)):
        Path("d", color).mkdir(parents=True)
        for video_index in range(video_count):
            frames = [
                make_test_image(color, [video_index, index]) for index in range(80 // video_count)
            ]
            write_video(Path(f"d/{color}/{video_index}.avi"), frames, fps=4)
    dataset = load_dataset("d")
    train_videos, val_videos = (
        {dataset.manifest.samples[index].video for index in indices}
        for indices in (dataset.train_indices, dataset.val_indices)
    )
    assert train_videos & val_videos == {"d/red/0.avi"} and len(val_videos) > 1
    red_frames = [name for name in map(dataset.get_file_name, dataset.val_indices) if "red" in name]
    assert red_frames == [f"d/red/0.avi#{index}" for index in range(16)]


def test_every_class_gets_the_same_validation_fraction():
    dataset = load_dataset(create_color_dataset(Path("d"), 40))
    assert dataset.count_per_class(dataset.val_indices) == [8, 8, 8]


def test_fixed_camera_holds_out_its_earliest_whole_clip():
    for color in ("red", "blue"):
        Path("d", color).mkdir(parents=True)
        for clip_index in range(3):
            frames = [make_test_image(color) + 3 * clip_index + index % 3 for index in range(12)]
            write_video(Path(f"d/{color}/{clip_index}.avi"), frames, fps=1)
    dataset = load_dataset("d")
    train_videos, val_videos = (
        {dataset.manifest.samples[index].video for index in indices}
        for indices in (dataset.train_indices, dataset.val_indices)
    )
    assert val_videos == {"d/blue/0.avi", "d/red/0.avi"} and not val_videos & train_videos
    assert not dataset.divided_classes and dataset.count_groups(dataset.val_indices) == 2


@pytest.mark.parametrize(("divided_count", "has_limit"), [(1, False), (2, True)])
def test_headline_is_replaced_only_if_many_classes_are_near_duplicates(divided_count, has_limit):
    for class_index, frame in itertools.product(range(5), range(10)):
        seed = [class_index, frame * (class_index >= divided_count)]
        pixels = np.random.default_rng(seed).integers(0, 200, (16, 16, 3), np.uint8) + frame
        save_image(Path(f"d/{class_index}/{frame}.png"), pixels)
    assert bool(describe_validation_limit(load_dataset("d"))) == has_limit


def write_site_table(get_site):
    paths = sorted(create_color_dataset(Path("d"), 20).rglob("*.png"))
    rows = [f"{path.relative_to('d')},{path.parent.name},{get_site(path)}" for path in paths]
    Path("d/labels.csv").write_text("\n".join(["file,label,site", *rows]))


def test_group_column_keeps_each_site_in_one_split():
    write_site_table(lambda path: f"site {int(path.stem) % 5}")
    dataset = load_dataset("d", group_column="site")
    train_sites, val_sites = (
        {dataset.manifest.samples[index].group for index in indices}
        for indices in (dataset.train_indices, dataset.val_indices)
    )
    assert len(val_sites) == 1 and len(train_sites) == 4
    assert dataset.count_per_class(dataset.val_indices) == [4, 4, 4]


def test_group_column_with_one_site_per_class_is_refused():
    write_site_table(lambda path: f"site {path.parent.name}")
    with pytest.raises(DataError, match="--group-column site has most images of some class"):
        load_dataset("d", group_column="site")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.booleans()), min_size=1))
def test_group_split_keeps_groups_intact_and_every_class_in_training(rows):
    group_ids, class_indices, is_eligible = map(np.array, zip(*rows, strict=True))
    split_keys = np.random.default_rng(0).random(len(rows))
    val_rows = select_validation_groups(group_ids, class_indices, split_keys, is_eligible, 0.2)
    assert not set(group_ids[val_rows]) & set(np.delete(group_ids, val_rows))
    assert set(np.delete(class_indices, val_rows)) == set(class_indices)
    assert is_eligible[val_rows].all()


def test_only_new_images_are_decoded(monkeypatch):
    def record_decode(path, input_spec):
        decoded_paths.append(path)
        return load_without_upscaling(path, input_spec)

    create_color_dataset(Path("d"), 5)
    load_dataset("d")
    decoded_paths = []
    monkeypatch.setattr("clf_train.data.image_cache.load_without_upscaling", record_decode)
    new_path = save_image(Path("d/blue/new.png"), make_test_image("blue", 99))
    Path("d/red/0.png").rename("d/green/relabeled.png")
    image_cache = load_dataset("d").image_cache
    assert decoded_paths == [new_path]
    for index, path in enumerate(image_cache.paths):
        assert np.array_equal(image_cache.read_input(index), load_runtime_input(path))


def test_torchvision_dataset_is_converted_to_class_directories(monkeypatch):
    monkeypatch.setenv("CLF_CACHE", "cache")
    raw_directory = Path("cache/downloads/FashionMNIST/raw")
    raw_directory.mkdir(parents=True)
    images = struct.pack(">4i", 2051, 2, 28, 28) + bytes(1568)
    labels = struct.pack(">2i", 2049, 2) + b"\0\x09"
    for prefix in ("train", "t10k"):
        (raw_directory / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (raw_directory / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    manifest = read_training_manifest("torchvision:FashionMNIST", ignore_progress)
    assert [sample.label for sample in manifest.samples if sample.split == "test"] == ["0", "9"]
    display_names = read_display_names(manifest, None)
    assert resolve_display_names(("0", "9"), display_names) == ("T-shirt/top", "Ankle boot")


def test_default_names_file_gives_unique_display_names():
    Path("cat_to_name.json").write_text(json.dumps({"1": "rose", "2": "rose", "3": "iris"}))
    manifest = read_training_manifest(create_color_dataset(Path(), 1), ignore_progress)
    labels = resolve_display_names(("1", "2", "3", "4"), read_display_names(manifest, None))
    assert labels == ("rose (1)", "rose (2)", "iris", "4")


@pytest.mark.parametrize("capacity_gb", ["1", "0.000008", "0"])
def test_image_cache_matches_runtime_preprocessing_at_any_capacity(capacity_gb, monkeypatch):
    monkeypatch.setenv("CLF_CACHE_GB", capacity_gb)
    monkeypatch.setenv("CLF_CACHE", "cache")
    paths = [
        save_image(Path(f"{width}.jpg"), make_test_image("red", size=(width, 2 * width)))
        for width in (8, 24, 99, 300)
    ]
    images = read_variants(create_image_cache(paths), create_unaugmented_variants([0, 1, 2, 3]))
    assert np.array_equal(images, list(map(load_runtime_input, paths)))


def test_cache_file_is_replaced_only_when_an_image_is_modified(monkeypatch):
    monkeypatch.setenv("CLF_CACHE_GB", "0.000006")
    monkeypatch.setenv("CLF_CACHE", "cache")
    path, progress_calls = Path("a.bmp"), []
    for seed in range(5):
        image = make_test_image("red", seed)
        os.utime(save_image(path, image), (seed, seed))
        for _ in range(2):
            image_cache = create_image_cache([path], lambda *call: progress_calls.append(call))
            assert np.array_equal(image_cache.read_input(0), resize_to_input(image, INPUT_SPEC))
    assert len(progress_calls) == 5 and len(list(Path("cache/pixels").glob("[!.]*"))) == 1


def test_sample_range_is_measured_from_16_bit_images():
    paths = [
        save_image(Path(f"{low}.png"), np.tile(np.array([low, low + 500], np.uint16), (8, 4)))
        for low in (7000, 7400)
    ]
    assert compute_image_statistics(paths).sample_range == (7000, 7900)
    uint8_paths = list(create_color_dataset(Path("d"), 5).rglob("*.png"))
    assert compute_image_statistics(uint8_paths + paths[:1]).sample_range is None
