import json
from collections import Counter
from pathlib import Path

import pytest

from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from tests.runtime.dataset import format_writers as writers
from tests.runtime.dataset.support import create_files, create_image_directories, get_case_texts
from tests.support import make_test_image, write_video

ROWS = [
    ("cat/0.jpg", "cat", "north"),
    ("cat/1.jpg", "cat", "south"),
    ("dog/2.jpg", "dog", "north"),
    ("dog/3.jpg", "dog", ""),
]
HEADER = ("file_name", "label", "Site")
TEXTS = {
    "labels.csv": writers.format_csv([HEADER, *ROWS]),
    "sites.csv": writers.format_csv([row[::2] for row in (HEADER, *ROWS)]),
    "metadata.jsonl": writers.format_json_lines(
        dict(zip(HEADER, row, strict=True)) for row in ROWS
    ),
    "export.json": json.dumps(
        [writers.create_label_studio_task(name, [label], Site=site) for name, label, site in ROWS]
    ),
}


def create_dataset(file_name):
    create_files(*(f"d/{row[0]}" for row in ROWS))
    writers.save_files(Path("d"), {file_name: TEXTS[file_name]})


@pytest.mark.parametrize("file_name", TEXTS)
def test_group_column_fills_groups(file_name):
    create_dataset(file_name)
    manifest = read_dataset("d", group_column="site")
    expected = [(label, site or None) for _, label, site in ROWS]
    assert [(sample.label, sample.group) for sample in manifest.samples] == expected
    assert get_case_texts(manifest, "images_without_group") == ["d/dog/3.jpg"]


@pytest.mark.parametrize("file_name", TEXTS)
def test_unused_column_is_named_with_the_flag(file_name):
    create_dataset(file_name)
    manifest = read_dataset("d")
    assert get_case_texts(manifest, "unused_columns")[0].endswith("pass --group-column Site")
    assert not any(sample.group for sample in manifest.samples)


def test_group_column_of_zeros_and_ones_is_not_a_label():
    create_files("d/0.jpg", "d/1.jpg")
    Path("d/a.csv").write_text("file,cat,dog,camera\n0.jpg,1,0,1\n1.jpg,0,1,0\n")
    samples = read_dataset("d/a.csv", "camera").samples
    assert [(sample.label, sample.group) for sample in samples] == [("cat", "1"), ("dog", "0")]


def test_missing_group_column_error_lists_the_columns():
    create_dataset("labels.csv")
    with pytest.raises(DataError, match=r"--group-column patient is not a column.*: Site"):
        read_dataset("d", "patient")
    create_image_directories("e/cat", "e/dog")
    with pytest.raises(DataError, match="needs an annotation table"):
        read_dataset("e", "patient")


def test_image_in_two_groups_is_refused():
    create_files("d/0.jpg")
    Path("d/a.csv").write_text("file,label,site\n0.jpg,cat,north\n0.jpg,cat,south\n")
    with pytest.raises(DataError, match="two values of site, 'north' and 'south'"):
        read_dataset("d", "site")


def test_each_clip_is_a_group():
    create_image_directories("d/red", "d/blue", image_count=1)
    for name in ("a", "b"):
        write_video(Path(f"d/red/{name}.avi"), [make_test_image("red")] * 10)
    groups = Counter(sample.group for sample in read_dataset("d").samples)
    assert groups == {None: 2, "d/red/a.avi": 2, "d/red/b.avi": 2}


def test_each_recording_is_a_group():
    create_image_directories("d/cat", "d/dog", image_count=1)
    editor = DatasetEditor(Path("d"))
    for batch_id in "aabbb":
        editor.record_frame("cat", make_test_image("red"), batch_id)
    groups = Counter(sample.group for sample in read_dataset("d").samples if sample.group)
    assert sorted(groups.values()) == [2, 3]


def test_frames_with_no_recording_id_are_grouped_by_time():
    times = ["115959-900000", "120000-000000", "120001-500000", "120100-000000", "999999-000000"]
    create_files(*(f"d/cat/20260304-{time}-{index:04x}.jpg" for index, time in enumerate(times)))
    first, *others = (sample.group for sample in read_dataset("d").samples)
    assert first and others == [first, first, None, None]
