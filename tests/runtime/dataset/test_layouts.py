import os
import shutil
import zipfile
from pathlib import Path

import pytest

from clf_runtime.dataset import zip_archive
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.reader import read_dataset, resolve_sample_path
from clf_runtime.errors import DataError
from clf_runtime.images.decode import decode_image
from tests.runtime.dataset.support import (
    create_files,
    create_image_directories,
    get_case_texts,
    read_assignments,
    read_class_splits,
)
from tests.support import make_test_image, write_video


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("bus train", "bus:train train:train"),
        ("a A b", "A:train a:train b:train"),
        ("valid/monday valid/tuesday invalid/monday invalid/tuesday", "invalid:train valid:train"),
        ("cat dog val/cat val/dog", "cat:train cat:val dog:train dog:val"),
        ("cat/train cat/test dog/train dog/test", "cat:test cat:train dog:test dog:train"),
        ("x/y/cat x/y/dog", "cat:train dog:train"),
        ("x/seg_train/seg_train/a x/Valid/a x/TEST_SET/a", "a:test a:train a:val"),
        ("train/0 train/1 test/0 extra/0", "0:test 0:train 1:train"),
        ("train/a test_public/a test_private/b", "a:test a:train b:test"),
        ("train/a val2017/a test_v2/a", "a:test a:train a:val"),
        ("train/a test/a test_blurred/b", "a:test a:train"),
        ("a b test_v2/a", "a:test a:train b:train"),
        ("flask test_tube/small test_tube/large", "flask:train test_tube:train"),
        ("cells/a cells/b cells/cells/a cells/cells/b", "a:train b:train"),
        ("cat/day1 cat/day2 dog/day1 dog/day2", "cat:train dog:train"),
        ("cat dog __MACOSX/cat .bin/cat _unlabelled", "cat:train dog:train None:unlabelled"),
    ],
)
def test_common_directory_layouts_are_detected(layout, expected):
    create_image_directories(*(f"d/{name}" for name in layout.split()))
    assert [f"{label}:{split}" for label, split in read_class_splits("d")] == expected.split()


@pytest.mark.parametrize(
    ("layout", "interpretations"),
    [
        ("shop/bike shop/mug webcam/bike webcam/mug", "shop, webcam.*bike, mug"),
        ("train/steam train/diesel bus", "bus, train.*diesel, steam"),
        ("cat/day1 cat/day2 train/day1 train/day2 valid/day1", "cat, train, valid.*day1, day2"),
        ("cat dog test", "a class next to cat, dog.*held-out"),
    ],
)
def test_ambiguous_layout_error_lists_both_interpretations(layout, interpretations):
    create_image_directories(*(f"d/{name}" for name in layout.split()))
    with pytest.raises(DataError, match=f"ambiguous.*{interpretations}"):
        read_dataset("d")


@pytest.mark.parametrize("splits", [["test"], ["test", "val"]])
def test_normal_class_may_lie_beside_splits_that_hold_only_defects(splits):
    create_image_directories("d/Good", *(f"d/{split}/bad" for split in splits))
    assert read_class_splits("d") == [("Good", "train"), *(("bad", split) for split in splits)]


def test_every_skipped_file_is_reported_under_its_stored_issue_key():
    create_image_directories("d/cat", "d/dog")
    create_files("d/loose.jpg", "d/cat/IMG_7", "d/cat/notes.txt", "d/.DS_Store")
    Path("d/empty").mkdir()
    Path("d/bird").symlink_to("unplugged/bird")
    manifest = read_dataset("d")
    assert len(read_assignments("d")) == 6
    assert {issue.key: get_case_texts(manifest, issue.key) for issue in manifest.issues} == {
        "Pictures outside any class folder, left out": ["d/loose.jpg"],
        "Files with no extension, left out; add one to any picture": ["d/cat/IMG_7"],
        "Files of other kinds, left out": ["d/cat/notes.txt"],
        "Empty class folders, left out": ["d/empty"],
        "Links to nothing, left out": ["d/bird"],
        "hidden_files": ["d/.DS_Store"],
    }


def test_only_a_directory_of_identical_files_is_a_nested_copy():
    create_image_directories("d/1", "d/2", "d/3/1", "d/3/2")
    assert get_case_texts(read_dataset("d"), "nested_copies") == ["d/3"]
    for path in Path("d/3").rglob("*.jpg"):
        path.write_text("other content")
    assert read_class_splits("d") == [("1", "train"), ("2", "train"), ("3", "train")]


def test_non_utf8_class_name_is_escaped():
    create_image_directories("d/cat", os.fsdecode(b"d/caf\xe9"))
    assert read_class_splits("d") == [("caf\\xe9", "train"), ("cat", "train")]


def test_editor_detects_the_same_classes_as_the_reader():
    create_image_directories("d/photos/cat", "d/photos/dog")
    DatasetEditor(Path("d")).record_frame("Cat", make_test_image("red"), "batch")
    assert list(DatasetEditor(Path("d")).index.get_class_directories()) == ["cat", "dog"]
    assert len(list(Path("d/photos/cat").rglob("*.*"))) == 4
    assert read_class_splits("d") == [("cat", "train"), ("dog", "train")]


def test_zip_archive_has_the_same_samples_as_its_directory():
    create_image_directories("d/cat", "d/dog")
    shutil.make_archive("photos", "zip", ".", "d")
    expected = {f"photos.zip/{name}": value for name, value in read_assignments("d").items()}
    assert read_assignments("photos.zip") == expected
    assert resolve_sample_path(Path("photos.zip"), "d/cat/0.jpg").is_file()


def test_modified_zip_archive_is_extracted_again():
    create_image_directories("d/cat", "d/dog")
    shutil.make_archive("photos", "zip", ".", "d")
    assert len(read_assignments("photos.zip")) == 6
    with zipfile.ZipFile("photos.zip", "a") as archive:
        archive.writestr("d/bird/0.jpg", b"")
    assert len(read_assignments("photos.zip")) == 7


@pytest.mark.parametrize("name", ["../out.jpg", "a/../../out.jpg", "/out.jpg", "C:\\out.jpg"])
def test_zip_archive_with_path_traversal_is_rejected_before_extraction(name, monkeypatch):
    monkeypatch.setenv("CLF_CACHE", "cache")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("cat/0.jpg", b"")
        archive.writestr(name, b"")
    with pytest.raises(DataError, match="outside the archive's root"):
        read_dataset("a.zip")
    assert not list(Path().rglob("*.jpg"))


@pytest.mark.parametrize("constant_name", ["MAX_BYTES", "MAX_FILES"])
def test_oversized_or_truncated_zip_archive_is_rejected(constant_name, monkeypatch):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for index in range(4):
            archive.writestr(f"cat/{index}.jpg", bytes(1000))
    Path("truncated.zip").write_bytes(Path("a.zip").read_bytes()[:-30])
    with pytest.raises(DataError, match="cannot extract"):
        read_dataset("truncated.zip")
    monkeypatch.setattr(zip_archive, constant_name, 3)
    with pytest.raises(DataError, match="over the limit"):
        read_dataset("a.zip")


def test_each_video_is_sampled_into_frames_or_reported():
    create_files("d/red/broken.mp4", "d/blue/IMG_1.heic", "d/blue/IMG_1.MOV")
    write_video(Path("d/red/clip.avi"), [make_test_image("red", seed) for seed in range(40)])
    manifest = read_dataset("d")
    frames = [sample for sample in manifest.samples if sample.video]
    expected_names = [f"d/red/clip.avi#{index}" for index in range(0, 40, 5)]
    assert [sample.name for sample in frames] == expected_names
    assert abs(decode_image(frames[1].path).astype(int) - make_test_image("red", 5)).mean() < 8
    assert resolve_sample_path(Path("d"), "red/clip.avi#5") == frames[1].path
    video_errors = get_case_texts(manifest, "Clips that could not be read in full")
    assert video_errors[0].startswith("d/red/broken.mp4")
    assert get_case_texts(manifest, "live_photo_videos") == ["d/blue/IMG_1.MOV"]
