"""Classes, removed files and review items keep their identity through renames and merges."""

import time
from pathlib import Path

import pytest

from clf_runtime.dataset.editing.directory_index import compute_digest
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.editing.review_items import ReviewList
from clf_runtime.dataset.issues import EMPTY_CLASSES, UNSUPPORTED_FILES
from clf_runtime.errors import DataError
from tests.runtime.dataset.support import create_files, list_files

RENAMES = {
    "rename": [("cat", "kitten")],
    "merge": [("cat", "dog")],
    "rename twice": [("cat", "kitten"), ("kitten", "tiger")],
    "swap": [("cat", "other"), ("dog", "cat"), ("other", "dog")],
}


@pytest.fixture
def editor():
    for name in ("cat", "dog", "fox"):
        for index in range(3):
            create_files(path := Path(f"d/{name}/{index}.jpg"))
            path.write_text(f"{name} {index}")
    return DatasetEditor(Path("d"))


def apply_renames(case):
    """Another process makes them. Returns the last name of `cat`."""
    for old_name, new_name in RENAMES[case]:
        DatasetEditor(Path("d")).rename_class(old_name, new_name, allow_merge=True)
    return new_name


def find_class(content):
    (path,) = (path for path in Path("d").glob("*/*.jpg") if path.read_text() == content)
    return path.parent.name


def list_suspects(editor, metrics):
    issues = ReviewList(editor.index, metrics).list_label_issues()
    return [(path.read_text(), suggested_label) for path, suggested_label in issues]


def build_metrics(*suspects):
    records = [{"file": f"pictures.zip/{name}", "suggested": label} for name, label in suspects]
    return {"start_time": time.time(), "suspects": records}


@pytest.mark.parametrize("case", RENAMES)
def test_restore_and_undo_use_the_new_name(editor, case):
    editor.remove_files([editor.root / "cat/0.jpg"], "a")
    editor.move_files([editor.root / "cat/1.jpg"], "fox", "b")
    expected_name = apply_renames(case)
    editor.restore_files(list_files(editor, ".bin"))
    assert editor.undo_action("b") == 0
    assert find_class("cat 0") == find_class("cat 1") == expected_name


@pytest.mark.parametrize("case", RENAMES)
def test_review_items_stay_open_or_accepted(editor, case):
    metrics = build_metrics(("cat/0.jpg", "fox"), ("cat/1.jpg", "fox"), ("fox/0.jpg", "cat"))
    editor.accept_files([editor.root / "cat/1.jpg"])
    expected_name = apply_renames(case)
    assert list_suspects(editor, metrics) == [("cat 0", "fox"), ("fox 0", expected_name)]
    (path,) = (path for path in list_files(editor, expected_name) if path.read_text() == "cat 1")
    assert not list_suspects(editor, build_metrics((path.relative_to(editor.root), "fox")))


def test_marker_of_an_earlier_release_survives_a_rename(editor):
    create_files(f"d/.accepted/{compute_digest(['cat/0.jpg'])}")
    metrics = {"suspects": build_metrics(("cat/0.jpg", "fox"), ("cat/1.jpg", "fox"))["suspects"]}
    apply_renames("rename")
    assert list_suspects(editor, metrics) == [("cat 1", "fox")]


def test_reused_name_is_another_class(editor):
    apply_renames("rename")
    editor.move_files([editor.root / "dog/0.jpg"], "cat")
    editor.remove_class("cat")
    editor.restore_files(list_files(editor, ".bin"))
    assert find_class("dog 0") == "cat"
    resolve_classes = editor.index.resolve_model_classes
    assert resolve_classes(["cat"], 0) == {"cat": "kitten"}
    assert resolve_classes(["cat"], editor.index.journal.get_revision()) == {"cat": "cat"}


@pytest.mark.parametrize("new_name", ["kitten", "dog"])
def test_undo_and_redo_of_a_rename_update_the_identity(editor, new_name):
    metrics = build_metrics(("cat/0.jpg", "fox"), ("fox/0.jpg", "cat"))
    editor.rename_class("cat", new_name, allow_merge=True)
    for revert_action, expected_name in 2 * [
        (editor.undo_action, "cat"),
        (editor.redo_action, new_name),
    ]:
        revert_action()
        assert list_suspects(editor, metrics) == [("cat 0", "fox"), ("fox 0", expected_name)]


def test_undo_of_a_rename_takes_no_file_from_a_later_merge(editor):
    editor.rename_class("cat", "kitten", False, "a")
    editor.rename_class("kitten", "dog", True, "b")
    assert editor.undo_action("a") == 1 and len(list_files(editor, "dog")) == 6


@pytest.mark.parametrize("content", ["", "{}x", "[1]", '[{"paths": {"cat": "../outside"}}]'])
def test_corrupt_journal_is_empty(editor, content):
    Path("d/.renames.json").write_text(content)
    assert editor.index.journal.resolve_path("cat/0.jpg", 0) == "cat/0.jpg"
    assert apply_renames("rename") == editor.index.journal.resolve_class_name("cat", 0)


def test_audit_issues_end_when_their_files_are_gone(editor):
    create_files("d/cat/notes.txt")
    editor.add_class("owl")
    audit = {
        "Unreadable": [f"{editor.root}/cat/0.jpg: the JPEG is corrupt (a: b)"],
        UNSUPPORTED_FILES.key: ["d/cat/notes.txt"],
        EMPTY_CLASSES.key: ["d/owl"],
    }
    unreadable, *others = ReviewList(editor.index, {"audit": audit}).list_audit_issues()
    assert unreadable.file_groups == [([editor.root / "cat/0.jpg"], "the JPEG is corrupt (a: b)")]
    assert [item.title for item in others] == [UNSUPPORTED_FILES.title, EMPTY_CLASSES.title]
    editor.move_files([editor.root / "cat/0.jpg"], "owl")
    Path("d/cat/notes.txt").unlink()
    assert not ReviewList(editor.index, {"audit": audit}).list_audit_issues()


def test_emptying_the_trash_drops_only_the_actions_that_it_makes_irreversible(editor):
    editor.move_files([editor.root / "cat/0.jpg"], "dog")
    editor.remove_class("fox")
    editor.empty_trash()
    assert editor.undo_action() == 0 and find_class("cat 0") == "cat"
    with pytest.raises(DataError, match="nothing to undo"):
        editor.undo_action()
