"""No edit changes how the dataset reader reads the other files."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.editing.recordings import list_recordings
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from tests.runtime.dataset.support import create_files, list_files, read_class_splits, read_tree
from tests.support import make_test_image

LAYOUTS = {
    "flat": ["{name}"],
    "subdirectories": ["{name}/day1", "{name}/day2"],
    "wrapper": ["wrapper/{name}/day1"],
    "validation beside classes": ["{name}", "val/{name}/day1"],
    "splits": ["train/{name}/day1", "test/{name}"],
    "splits inside classes": ["{name}/train", "{name}/test"],
}
CLASS_NAMES = st.sampled_from(["cat", "dog", "labels", "pictures", "mask", "invalid"])
VERBS = ["record", "merge", "drop", "move", "unlabel", "remove", "restore", "split", "undo"]
SPLITS = st.sampled_from(["train", "val", "test"])
BLACK_IMAGE = np.zeros((8, 8, 3), np.uint8)


def create_editor(root, layout):
    """Each file contains its class and split."""
    for name in ("cat", "dog"):
        for index, template in enumerate(LAYOUTS[layout]):
            split = next((split for split in ("val", "test") if split in template), "train")
            create_files(path := root / template.format(name=name) / f"{name}.{index}.jpg")
            path.write_text(f"{name} {split}")
    return DatasetEditor(root)


def read_labels(root):
    return {sample.path: (sample.label, sample.split) for sample in read_dataset(root).samples}


def apply_edit(editor, verb, name, other_name, split):
    """Return the class and split that new or moved files must have, with None for any."""
    if verb == "record":
        editor.record_frame(editor.add_class(name), BLACK_IMAGE, other_name, split=split)
        return name, None
    if verb == "merge":
        return editor.rename_class(name, other_name, allow_merge=True), None
    if verb == "move":
        editor.move_files(list_files(editor, name), other_name)
        return other_name, None
    if verb == "split":
        editor.set_split(list_files(editor, name), split)
        return name, split
    {
        "drop": lambda: editor.remove_class(name),
        "unlabel": lambda: editor.move_files(list_files(editor, name), "_unlabelled"),
        "remove": lambda: editor.remove_files(list_files(editor, name)),
        "restore": lambda: editor.restore_files(list_files(editor, ".bin")),
        "undo": editor.undo_action,
    }[verb]()
    return None, None


@given(
    st.sampled_from(list(LAYOUTS)),
    st.lists(st.tuples(st.sampled_from(VERBS), CLASS_NAMES, CLASS_NAMES, SPLITS), max_size=6),
)
@example("subdirectories", [("drop", "cat", "", "")])
@example("flat", [("record", "labels", "", "train"), ("record", "pictures", "", "train")])
@example("flat", [("record", "mask", "", "train"), ("record", "pictures", "", "train")])
@example("flat", [("split", "cat", "", "val"), ("record", "invalid", "", "train")])
@example("flat", [("split", "cat", "", "val"), ("split", "cat", "", "train")])
@example("flat", [("merge", "cat", "pictures", ""), ("merge", "dog", "pictures", "")])
def test_edit_changes_only_its_own_files(layout, edits):
    with tempfile.TemporaryDirectory() as directory:
        editor = create_editor(root := Path(directory).resolve(), layout)
        for edit in edits:
            old_labels = read_labels(root)
            try:
                expected_label, expected_split = apply_edit(editor, *edit)
            except DataError as error:
                assert "does not exist" in str(error) or "nothing to undo" in str(error)
                continue
            labels = read_labels(root)
            assert set(labels) == {path for path in root.rglob("*.jpg") if ".bin" not in path.parts}
            for path, (label, split) in labels.items():
                assert old_labels.get(path, (label, split)) == (label, split)
                if path not in old_labels:
                    assert expected_label in (None, label) and expected_split in (None, split)
                    assert label not in ("day1", "day2", "train", "val", "test", "wrapper")
            DatasetEditor(root)  # The server starts.


def test_unambiguous_edits_write_no_marker():
    editor = create_editor(Path("d"), "flat")
    editor.record_frame(editor.add_class("fox"), BLACK_IMAGE, "1", split="val")
    editor.remove_class("cat")
    assert not list(Path("d").rglob(".classes"))


def test_edit_that_would_reinterpret_the_dataset_is_reverted():
    create_files("d/cat/0.jpg", "d/dog/0.jpg", "d/fox/cat/0.jpg")
    editor = DatasetEditor(Path("d"))
    with pytest.raises(DataError, match="reverted"):
        editor.rename_class("fox", "test tube", allow_merge=False)
    assert set(read_tree("d")) - {Path("d/.edit.lock")} == {
        Path(f"d/{name}/0.jpg") for name in ("cat", "dog", "fox/cat")
    }


def test_table_that_agreed_with_the_directories_does_not_contradict_an_edit():
    create_files(*(f"d/{name}/{name}{index}.jpg" for name in ("cat", "dog") for index in range(3)))
    rows = [f"{path.name},{path.parent.name}\n" for path in Path("d").rglob("*.jpg")]
    Path("d/labels.csv").write_text("file,label\n" + "".join(rows))
    editor = DatasetEditor(Path("d"))
    editor.move_files([editor.root / "cat/cat0.jpg"], "dog")
    assert read_labels(Path("d"))[Path("d/dog/cat0.jpg")] == ("dog", "train")
    (issue,) = (issue for issue in read_dataset("d").issues if issue.title == "Unused tables")
    assert "delete d/.classes" in issue.cases[0].text


@pytest.mark.parametrize("layout", list(LAYOUTS)[3:])
@pytest.mark.parametrize("category", ["_unlabelled", ".bin", "removed class"])
def test_file_keeps_its_split_outside_the_classes(layout, category):
    editor = create_editor(Path("d"), layout)
    if category == "removed class":
        editor.remove_class("cat")
    else:
        editor.move_files(list_files(editor, "cat"), "_unlabelled")
    if category == ".bin":
        editor.remove_files(list_files(editor, "_unlabelled"))
    paths = list_files(editor, "_unlabelled") + list_files(editor, ".bin")
    assert [editor.index.find_split(path.parent, editor.index.get_layout()) for path in paths] == [
        path.read_text().split()[1] for path in paths
    ]
    editor.move_files(paths, "dog")
    samples = read_dataset("d").samples
    assert len(samples) == 4
    assert all(sample.split == sample.path.read_text().split()[1] for sample in samples)


def test_defects_of_an_anomaly_dataset_stay_test_images():
    create_files("d/good/0.jpg", "d/good/1.jpg", "d/good/2.jpg", "d/bad/0.jpg")
    editor = DatasetEditor(Path("d"))
    editor.set_split(list_files(editor, "bad"), "test")
    editor.move_files([editor.root / "good/1.jpg"], "bad")
    editor.move_files([editor.root / "good/2.jpg"], "anomaly")
    editor.record_frame("bad", BLACK_IMAGE, "1")
    assert read_class_splits("d") == [("anomaly", "test"), ("bad", "test"), ("good", "train")]


def test_class_of_a_classifier_still_records_training_images_after_all_are_held_out():
    editor = create_editor(Path("d"), "flat")
    editor.set_split(list_files(editor, "cat"), "val")
    editor.record_frame("cat", BLACK_IMAGE, "1")
    assert read_class_splits("d") == [("cat", "train"), ("cat", "val"), ("dog", "train")]


def test_recordings_are_listed_with_their_splits():
    editor = DatasetEditor(Path("d"))
    for class_name in map(editor.add_class, ("cat", "dog")):
        for batch_id, split in [("1", "train"), ("1", "train"), ("2", "val")]:
            editor.record_frame(class_name, make_test_image("red"), batch_id, split=split)
    assert read_class_splits("d") == [(n, s) for n in ("cat", "dog") for s in ("train", "val")]
    create_files("d/cat/photo.jpg", "d/cat/clip.mp4")
    recordings = list_recordings(editor.index, "cat")
    assert [(split, len(paths)) for split, paths in recordings] == [
        ("train", 1),
        ("val", 1),
        ("train", 2),
    ]
    editor.set_split(recordings[1].paths, "train")
    assert not Path("d/val/cat").exists()
