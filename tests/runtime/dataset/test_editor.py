import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.dataset.editing.directory_index import TRASH_DIRECTORY
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from tests.runtime.dataset.support import list_files
from tests.support import make_test_image, save_image

LAYOUTS = ["{name}", "{split}/{name}", "{name}/{split}", "wrapper/{split}/{name}"]
CLASS_NAMES = st.sampled_from(["cat", "dog", "fox"])
ACTIONS = st.tuples(
    st.sampled_from(["add", "merge", "drop", "record", "move", "unlabel", "remove", "restore"]),
    CLASS_NAMES,
    CLASS_NAMES,
)


def create_editor(root, layout):
    """All classes use the same file names, so that moves collide."""
    for name in ("cat", "dog", "owl", "yak"):
        for split in ("train", "val"):
            directory = root / layout.format(name=name, split=split)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{split}.jpg").write_text(f"{name} {split}")
    return DatasetEditor(root)


def count_files(editor):
    return {name: len(list_files(editor, name)) for name in editor.index.get_class_directories()}


def read_snapshot(root, include_trash=False):
    paths = root.rglob("*.jpg")
    return {
        path: path.read_bytes()
        for path in paths
        if include_trash or TRASH_DIRECTORY not in path.parts
    }


def apply_action(editor, action, class_name, target_name):
    {
        "add": lambda: editor.add_class(class_name),
        "merge": lambda: editor.rename_class(class_name, target_name, allow_merge=True),
        "drop": lambda: editor.remove_class(class_name),
        "record": lambda: editor.record_frame(class_name, make_test_image("red"), target_name),
        "move": lambda: editor.move_files(list_files(editor, class_name), target_name),
        "unlabel": lambda: editor.move_files(list_files(editor, class_name), "_unlabelled"),
        "remove": lambda: editor.remove_files(list_files(editor, class_name)),
        "restore": lambda: editor.restore_files(list_files(editor, TRASH_DIRECTORY)),
    }[action]()


@given(st.sampled_from(LAYOUTS), st.lists(ACTIONS, max_size=6))
def test_any_action_sequence_is_reversible_without_data_loss(layout, actions):
    with tempfile.TemporaryDirectory() as directory:
        editor = create_editor(root := Path(directory).resolve(), layout)
        initial_snapshot, initial_counts = read_snapshot(root), count_files(editor)
        for action in actions:
            with suppress(DataError):  # The class does not exist.
                apply_action(editor, *action)
        final_snapshot = read_snapshot(root)
        stored_contents = set(read_snapshot(root, include_trash=True).values())
        assert set(initial_snapshot.values()) <= stored_contents
        while editor.get_history("").undo_stack:
            assert editor.undo_action() == 0
        assert (read_snapshot(root), count_files(editor)) == (initial_snapshot, initial_counts)
        while editor.get_history("").redo_stack:
            assert editor.redo_action() == 0
        assert read_snapshot(root) == final_snapshot


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_reader_lists_moved_images_in_their_original_split_without_the_trash(layout):
    editor = create_editor(Path("d"), layout)
    editor.move_files(list_files(editor, "cat"), "fox")
    editor.remove_class("dog")
    samples = [sample for sample in read_dataset("d").samples if sample.label < "owl"]
    assert {(sample.label, sample.split, sample.path.read_text()) for sample in samples} == {
        ("fox", "train", "cat train"),
        ("fox", "val", "cat val"),
    }


def test_undo_reverts_one_batch_of_one_client_exactly_once():
    editor = DatasetEditor(Path("d"))
    editor.add_class("cat", "client_a")
    requests = [("client_a", "1"), ("client_a", "2"), ("client_b", "3"), ("client_a", "2")]
    for client_id, batch_id in requests:
        editor.record_frame("cat", make_test_image("red"), batch_id, client_id)
    action = editor.get_history("client_a").undo_stack[-1]
    assert action.description == "record 2 images of cat"
    editor.undo_action("client_a", action.id)
    with pytest.raises(DataError, match="already"):
        editor.undo_action("client_a", action.id)
    assert count_files(editor) == {"cat": 2} and len(list_files(editor, TRASH_DIRECTORY)) == 2
    editor.undo_action("client_a")
    editor.undo_action("client_a")
    assert count_files(editor) == {"cat": 1}


def test_undo_skips_a_replaced_file():
    editor = create_editor(Path("d"), "{name}")
    editor.move_files([editor.index.resolve_media_path("cat/val.jpg")], "fox")
    Path("d/fox/val.jpg").write_text("another image")
    assert editor.undo_action() == 1 and Path("d/fox/val.jpg").exists()


def test_index_detects_external_modifications():
    editor = create_editor(Path("d"), "{name}")
    assert count_files(editor)["cat"] == 2
    Path("d/cat").rename("d/kitten")
    with pytest.raises(DataError, match="class 'cat' does not exist"):
        editor.record_frame("cat", make_test_image("red"), "1")
    shutil.rmtree("d")
    editor.add_class("new")
    assert count_files(editor) == {"new": 0}


@pytest.mark.parametrize(
    "name",
    ["..", "../x", "/x", "a\\b", "C:x", ".hidden", "_unlabelled", " ", "a\0", "x" * 300, "Test"],
)
def test_unsafe_or_reserved_class_name_is_rejected(name):
    with pytest.raises(DataError):
        DatasetEditor(Path("d")).add_class(name)
    assert list(Path().rglob("*")) == [Path("d"), Path("d/.edit.lock")]


def test_paths_outside_the_root_are_rejected():
    external = save_image(Path("outside/a.jpg"), make_test_image("red")).absolute()
    editor = create_editor(Path("d"), "{name}")
    Path("d/cat/link.jpg").symlink_to(external)
    Path("d/linked").symlink_to(external.parent)
    for name in (
        "../outside/a.jpg",
        str(external),
        "cat/link.jpg",
        "linked/a.jpg",
        ".bin/../a.jpg",
    ):
        with pytest.raises(FileNotFoundError):
            editor.index.resolve_media_path(name)
    with pytest.raises(DataError, match="outside the dataset directory"):
        editor.move_files([editor.index.resolve_media_path("cat/val.jpg")], "linked")
    assert count_files(editor) == dict.fromkeys(["cat", "dog", "owl", "yak"], 2)
