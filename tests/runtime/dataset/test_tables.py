import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from clf_runtime.dataset.reader import read_dataset
from clf_runtime.dataset.tables import path_resolver, reader
from clf_runtime.errors import DataError
from tests.allocations import limit_allocations
from tests.runtime.dataset.format_writers import WRITERS, save_files
from tests.runtime.dataset.support import (
    create_files,
    create_image_directories,
    get_case_texts,
    read_assignments,
    read_class_splits,
)

IMAGE_NAMES = [f"d/images/{index}.png" for index in range(4)]
EXPECTED_LABELS = ["cat", "dog", "dog", "cat"]


def create_table_dataset(text, encoding="utf-8"):
    create_files(*IMAGE_NAMES)
    Path("d/labels.csv").write_bytes(text.encode(encoding))


def read_labels():
    assignments = read_assignments("d")
    return [assignments[name][0] for name in IMAGE_NAMES if name in assignments]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/0.png,cat\nimages/1.png,dog\n2.png,dog\n3.png,cat\n",
        '\ufeffMine\r\n\r\n Label ;File\r\n"cat";images\\0.PNG\r\n;\r\ndog; 1\r\nDog;2\r\ncat;3',
        "id\tbreed\n0\tcat\n1\tdog\n2\tdog\n3\tcat",
        "0.png,cat\n1.png,dog\n2.png,dog\n3.png,cat\n",
        "id,name,label\n1,0.png,cat\n0,1.png,dog\n3,2.png,dog\n2,3.png,cat\n",
        "filename, cat, dog\n0.png, 1, 0\n1.png, 0, 1\n2.png, 0, 1\n3.png, 1, 0\n",
        "file,cat,dog\n0.png,1E+00,0\n1.png,0,1\n2.png,0,1.0\n3.png,1,0\nTotal,2,2\n",
        ",file,class_id,class_name\n0,0.png,0,cat\n1,1.png,1,dog\n2,2.png,1,dog\n3,3.png,0,cat",
    ],
)
def test_table_dialects_yield_the_same_labels(text):
    create_table_dataset(text)
    assert read_labels() == EXPECTED_LABELS and read_assignments("d") == read_assignments(
        "d/labels.csv"
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excel_encodings_are_decoded(encoding):
    create_table_dataset("file;label\n0.png;café\n1.png;Größe\n", encoding)
    assert read_labels() == ["café", "Größe"]


def test_one_hot_column_may_be_named_target():
    create_table_dataset("file,background,target\n0.png,1,0\n1.png,0,1\n")
    assert read_labels() == ["background", "target"]


def test_numeric_label_column_is_parsed_as_integers_with_skipped_rows_reported():
    create_table_dataset("file,label\n0.png,1\n1.png,1.0\n2.png,2.0\n3.png,NA\n9.png,1\n")
    manifest = read_dataset("d")
    assert read_labels() == ["1", "1", "2"]
    unlabeled_rows = get_case_texts(manifest, "Rows with no label, left out")
    assert unlabeled_rows == ["d/labels.csv line 5: 3.png"]
    missing_rows = get_case_texts(manifest, "Rows whose picture is missing, left out")
    assert missing_rows == ["d/labels.csv line 6: 9.png"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('file,label,notes\n0.png,cat,"dim\n1.png,dog,ok\n', "line 2 has an unclosed quote"),
        (
            "file,a,b\n0.png,1,0\n1.png,0,1\n2.png,0,1\n3.png,l,0\n",
            "column a must be 0 or 1, got 'l'",
        ),
        ("file,split\n0.png,train\n", "`label` column"),
        ("file,breed,species\n0.png,a,x\n1.png,a,y\n2.png,b,y\n", "breed, species"),
        ("file,label,split\n0.png,cat,later\n", "'later' is not train"),
    ],
)
def test_invalid_table_error_names_the_cause(text, cause):
    create_table_dataset(text)
    with pytest.raises(DataError, match=cause):
        read_dataset("d/labels.csv")


def test_table_overrides_only_container_directories():
    create_image_directories("d/part_0", "d/part_1", "e/cat", "e/dog", image_count=2)
    rows = "file,label\n{0}/0.jpg,red\n{0}/1.jpg,blue\n{1}/0.jpg,red\n{1}/1.jpg,{2}\n"
    Path("d/labels.csv").write_text(rows.format("part_0", "part_1", "blue"))
    assert read_class_splits("d") == [("blue", "train"), ("red", "train")]
    Path("e/labels.csv").write_text(rows.format("cat", "dog", "red"))
    with pytest.raises(DataError, match=r"ambiguous.*cat, dog.*blue, red"):
        read_dataset("e")


def test_roboflow_export_is_read_from_one_table_per_split():
    for split in ("train", "valid"):
        create_image_directories(f"d/{split}", image_count=2)
        Path(f"d/{split}/_classes.csv").write_text("filename, a, b\n0.jpg, 1, 0\n1.jpg, 0, 1\n")
    assert read_class_splits("d") == [("a", "train"), ("a", "val"), ("b", "train"), ("b", "val")]


def test_kaggle_ids_resolve_within_the_split_of_their_table():
    create_image_directories("d/train", "d/test", image_count=2)
    Path("d/train.csv").write_text("id,label\n0,cat\n1,dog\n")
    Path("d/sample_submission.csv").write_text("id,label\n0,cat\n1,cat\n")
    assert read_assignments("d") == {
        "d/train/0.jpg": ("cat", "train"),
        "d/train/1.jpg": ("dog", "train"),
    }


def test_ambiguous_file_cell_is_rejected():
    create_files("a/2.png", "b/2.png")
    Path("t.csv").write_text("id,label\n2,cat\n")
    with pytest.raises(DataError, match="line 2: '2' matches both"):
        read_dataset("t.csv")


@given(
    st.lists(
        st.sampled_from(["file", "label", "split", "1.png", ",", ";", '"', "\n", "\r", "/"])
        | st.text(max_size=3)
    )
)
def test_fuzzed_table_yields_existing_images_or_data_error(tmp_path_factory, tokens):
    create_files((directory := tmp_path_factory.getbasetemp() / "fuzzed") / "1.png")
    (directory / "t.csv").write_text("file,label\n" * (len(tokens) % 2) + "".join(tokens), "utf-8")
    with suppress(DataError):
        samples = read_dataset(directory / "t.csv").samples
        assert all(sample.path.is_file() and sample.label for sample in samples)


PLAIN_NAMES = ["cat", "dog", "Größe", "red wine", "target", "label", "0", "1", "7"]
AMBIGUOUS_NAMES = ["train", "valid", "invalid", "test", "images", "day", "a", "A"]


@settings(max_examples=500)
@given(st.data())
def test_generated_dataset_is_read_correctly_or_rejected(tmp_path_factory, generator):
    def draw_choice(*choices):
        return generator.draw(st.sampled_from(choices))

    class_names = generator.draw(
        st.lists(
            st.sampled_from(PLAIN_NAMES + AMBIGUOUS_NAMES), min_size=2, max_size=4, unique=True
        )
    )
    root, has_table = Path(draw_choice("d", "d/export", "d/a/b")), draw_choice(False, True)
    # Directories or a column with only split names are splits by definition.
    assume(not set(class_names) <= {"train", "valid", "test"})
    splits = draw_choice(
        [("train", "")],
        [("train", "train"), ("val", "valid")],
        [("train", "Training"), ("test", "test")],
    )
    template = draw_choice("", "images", "part_{}") if has_table else draw_choice("", "", "day{}")
    expected = {}
    for index in range(6 * len(class_names)):
        label = class_names[index % len(class_names)]
        split, split_directory = splits[index // len(class_names) % len(splits)]
        container = template.format(index // (2 * len(class_names)))
        directory = root / split_directory / ("" if has_table else label) / container
        expected[(directory / f"{index}.jpg").as_posix()] = (label, split)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("generated"))
        create_files(*expected)
        if has_table and draw_choice(False, True):
            write_random_export(root, expected, draw_choice)
        elif has_table:
            write_random_table(root, expected, class_names, draw_choice)
        try:
            assert read_assignments("d") == expected
        except DataError as error:
            is_table_ambiguous = re.search("column is ambiguous|could be|matches both", str(error))
            assert set(class_names) & set(AMBIGUOUS_NAMES) or (has_table and is_table_ambiguous)


def write_random_export(root, assignments, draw_choice):
    examples = {
        Path(name).relative_to(root).as_posix(): [label] for name, (label, _) in assignments.items()
    }
    encoding = draw_choice("utf-8", "utf-8-sig", "utf-16")
    save_files(root, draw_choice(*WRITERS)(examples), encoding, draw_choice("\n", "\r\n"))


def write_random_table(root, assignments, class_names, draw_choice):
    format_cell = draw_choice(
        lambda path: path.name, lambda path: path.stem, lambda path: str(path.relative_to(root))
    )
    file_cells = [format_cell(Path(name)) for name in assignments]
    columns = {draw_choice("file", "Image", "filename"): file_cells}
    labels = [label for label, _ in assignments.values()]
    if draw_choice(False, False, True):
        columns |= {name: [str(int(label == name)) for label in labels] for name in class_names}
    else:
        columns[draw_choice("label", "Class", "category")] = labels
    if draw_choice(False, True):
        columns["id"] = [str(index) for index in reversed(range(len(labels)))]
    if draw_choice(False, True):
        columns["size"] = [str(1000 + index) for index in range(len(labels))]
    ordered_columns = [[name, *cells] for name, cells in columns.items()][:: draw_choice(1, -1)]
    rows = map(draw_choice(",", ";", "\t", ", ").join, zip(*ordered_columns, strict=True))
    text = draw_choice("", "My photos\n\n") + draw_choice("\n", "\r\n", "\n\n").join(rows)
    encoding = draw_choice("utf-8", "utf-8-sig", "cp1252", "utf-16")
    (root / "labels.csv").write_bytes(text.encode(encoding))


@pytest.mark.parametrize("source", ["d", "d/labels.csv"])
def test_table_whose_only_image_has_conflicting_rows_is_refused(source):
    create_image_directories("d/cat", "d/dog")
    Path("d/labels.csv").write_text("file,label\ncat/0.jpg,cat\ncat/0.jpg,dog\n")
    with pytest.raises(DataError, match=r"conflicting rows \(.*0.jpg: cat and dog\)"):
        read_dataset(source)


def create_table_with_wide_row(suffix):
    rows = [f"{index}.png,{EXPECTED_LABELS[index % 4]}" for index in range(2000)]
    rows[10] += suffix
    create_table_dataset("\n".join(["file,label", *rows]))


@pytest.mark.parametrize("last_cell", ["", "note"])
def test_empty_columns_take_no_memory(last_cell):
    create_table_with_wide_row("," * 16_383 + last_cell)
    with limit_allocations(5 << 20):
        assert read_labels() == EXPECTED_LABELS


def test_row_with_thousands_of_extra_cells_is_refused():
    create_table_with_wide_row(",x" * 16_383)
    with limit_allocations(5 << 20), pytest.raises(DataError, match="line 12 has 16,385 cells"):
        read_dataset("d")


@pytest.mark.parametrize(
    ("limit_name", "message"),
    [("MAX_TABLE_ROWS", "over 2 rows"), ("MAX_TABLE_BYTES", "size limit")],
)
def test_oversized_table_is_refused(limit_name, message, monkeypatch):
    monkeypatch.setattr(reader, limit_name, 2)
    create_table_dataset("file,label\n0.png,cat\n1.png,dog\n")
    with pytest.raises(DataError, match=message):
        read_dataset("d")


@pytest.mark.parametrize("text", ["", "\ufeff", " \r\n", ",,\n;;\n"])
def test_empty_table_is_named_as_empty(text):
    create_table_dataset(text)
    with pytest.raises(DataError, match=r"labels\.csv: it is empty"):
        read_dataset("d/labels.csv")


def test_unsupported_encoding_is_an_error_only_if_the_table_lists_images():
    create_image_directories("d/cat", "d/dog")
    Path("d/notes.csv").write_bytes("дата,кошка\n".encode("cp1251"))
    assert read_class_splits("d") == [("cat", "train"), ("dog", "train")]
    Path("d/labels.csv").write_bytes("file,label\ncat/0.jpg,кошка\n".encode("cp1251"))
    with pytest.raises(DataError, match="neither UTF-8 nor Windows-1252 in line 2"):
        read_dataset("d")


@pytest.mark.parametrize("cell_format", ["/home/user/{}/a.jpg", "{}/A.JPG", "{}/a"])
def test_images_that_share_a_name_are_resolved_in_linear_time(cell_format, monkeypatch):
    image_count, folded_names = 200, []
    monkeypatch.setattr(
        path_resolver, "casefold_name", lambda name: folded_names.append(name) or name.casefold()
    )
    labels = {f"s{index}": EXPECTED_LABELS[index % 4] for index in range(image_count)}
    create_files(*(f"d/{name}/a.jpg" for name in labels))
    rows = (f"{cell_format.format(name)},{label}\n" for name, label in labels.items())
    Path("d/labels.csv").write_text("file,label\n" + "".join(rows))
    expected = {f"d/{name}/a.jpg": (label, "train") for name, label in labels.items()}
    assert read_assignments("d/labels.csv") == expected
    assert len(folded_names) < 30 * image_count
