import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from tests.allocations import limit_allocations
from tests.runtime.dataset import format_writers as writers
from tests.runtime.dataset.format_writers import create_label_studio_task, save_files
from tests.runtime.dataset.support import (
    create_files,
    create_image_directories,
    get_case_texts,
    read_assignments,
    read_class_splits,
)

ROOT = Path("d")
# Each camera directory has only some of the labels.
EXAMPLES = {
    "porch/0.jpg": ["red"],
    "porch/1.jpg": ["blue"],
    "garage/2.jpg": ["green"],
    "garage/3.jpg": ["red"],
}


def create_export(texts, image_names=EXAMPLES):
    create_files(*(ROOT / name for name in image_names))
    return save_files(ROOT, texts)


def read_labels(source=ROOT):
    return {
        Path(sample.name).relative_to(ROOT).as_posix(): sorted(sample.class_names)
        for sample in read_dataset(source).samples
    }


@pytest.mark.parametrize(
    "write_format",
    [writer for writer in writers.WRITERS if writer is not writers.write_signed_flags],
)
def test_export_takes_precedence_over_camera_directories(write_format):
    path = create_export(write_format(EXAMPLES))
    assert read_labels() == read_labels(path) == EXAMPLES
    shutil.make_archive("export", "zip", ROOT)
    assert read_class_splits("export.zip") == read_class_splits(ROOT)


@pytest.mark.parametrize("write_format", writers.MULTI_LABEL_WRITERS)
def test_lists_of_labels_make_a_multi_label_dataset(write_format):
    examples = {"0.jpg": ["a", "b"], "1.jpg": ["a"], "2.jpg": ["b", "c"], "3.jpg": ["c"]}
    create_export(write_format(examples), examples)
    assert read_labels() == examples and read_dataset(ROOT).is_multi_label


@pytest.mark.parametrize("write_format", writers.WRITERS)
def test_export_that_contradicts_class_directories_is_ambiguous(write_format):
    examples = {"cat/0.jpg": ["cat"], "cat/1.jpg": ["dog"], "dog/2.jpg": ["dog"]}
    create_export(write_format(examples), examples)
    with pytest.raises(DataError, match="ambiguous"):
        read_dataset(ROOT)


@settings(max_examples=200)
@given(st.data())
def test_damaged_export_yields_existing_images_or_data_error(tmp_path_factory, generator):
    root = tmp_path_factory.mktemp("damaged")
    create_files(*(root / name for name in EXAMPLES))
    texts = generator.draw(st.sampled_from(writers.WRITERS))(EXAMPLES)
    name, text = next(iter(texts.items()))
    if generator.draw(st.booleans()):
        start = generator.draw(st.integers(0, len(text)))
        texts[name] = text[:start] + text[start + generator.draw(st.integers(1, 30)) :]
    else:
        tokens = text.replace(",", " ").replace("}", " ").replace("]", " ").split()
        replacement = generator.draw(st.sampled_from(["null", "[]", "{}", "[[1]]", "7", '""']))
        texts[name] = text.replace(generator.draw(st.sampled_from(tokens)), replacement)
    path = save_files(root, texts)
    with suppress(DataError):
        assert all(
            sample.path.is_file() and sample.class_names for sample in read_dataset(path).samples
        )


def test_flags_with_no_header_for_the_file_column_are_refused():
    create_files("d/0.jpg", "d/1.jpg")
    Path("d/flags.csv").write_text("blue,green,red\n0.jpg,-1,-1,1\n1.jpg,1,-1,-1\n")
    with pytest.raises(DataError, match="3 names for 4 columns"):
        read_dataset("d/flags.csv")


def test_label_studio_upload_matches_the_original_file_name():
    tasks = [
        create_label_studio_task("/data/upload/1/0a1b2c3d-my_photo_1.jpg", ["cat"]),
        create_label_studio_task("/data/upload/1/1a1b2c3d-b.jpg", ["dog"]),
        create_label_studio_task("https://example.com/x/c%20d.jpg?signature=1", ["dog"]),
    ]
    create_export(
        {"a.json": json.dumps(tasks)}, ["my photo (1).jpg", "1a1b2c3d-b.jpg", "i/c d.jpg"]
    )
    assert read_labels() == {
        "my photo (1).jpg": ["cat"],
        "1a1b2c3d-b.jpg": ["dog"],
        "i/c d.jpg": ["dog"],
    }


def test_server_paths_that_share_a_name_do_not_match_one_local_file():
    text = "gs://b/x/0.jpg,cat\ngs://b/y/0.jpg,dog\ngs://b/x/1.jpg,dog\n"
    create_export({"import.csv": text}, ["images/0.jpg", "images/1.jpg"])
    assert read_labels() == {"images/1.jpg": ["dog"]}


def test_label_studio_annotators_are_resolved_by_majority():
    tasks = [
        create_label_studio_task("0.jpg", ["cat"], ["dog"], ["cat"]),
        create_label_studio_task("1.jpg", ["cat"], ["dog"]),
        create_label_studio_task("2.jpg", ["cat"], ["dog"]),
        create_label_studio_task("3.jpg"),
    ]
    tasks[2]["annotations"][0]["was_cancelled"] = True
    create_export({"a.json": json.dumps(tasks)}, [f"{index}.jpg" for index in range(4)])
    assert read_labels() == {"0.jpg": ["cat"], "2.jpg": ["dog"]}
    assert get_case_texts(read_dataset(ROOT), "disputed_images") == ["d/a.json task 2: 1.jpg"]


def test_edge_impulse_rows_in_each_split_are_read_once():
    entries = [
        {
            "path": f"{category}/{label}.jpg",
            "category": category,
            "label": {"type": "label", "label": label},
        }
        for category in ("training", "testing")
        for label in ("a", "b")
    ]
    texts = {"info.labels": json.dumps({"version": 1, "files": entries})}
    local_entries = [entry | {"path": Path(entry["path"]).name} for entry in entries[2:]]
    texts["testing/info.labels"] = json.dumps({"version": 1, "files": local_entries})
    create_export(texts, [entry["path"] for entry in entries])
    assert read_class_splits(ROOT) == [("a", "test"), ("a", "train"), ("b", "test"), ("b", "train")]
    assert not any(issue.is_problem for issue in read_dataset(ROOT).issues)


def test_vertex_split_is_optional_on_each_line():
    text = "test,gs://b/0.jpg,a\ngs://b/1.jpg,b\nVALIDATION,gs://b/2.jpg,a\ngs://b/3.jpg\n"
    create_export({"import.csv": text}, [f"{index}.jpg" for index in range(4)])
    assert list(read_assignments(ROOT).values()) == [("a", "test"), ("b", "train"), ("a", "val")]


def test_headers_and_flags_may_be_retyped():
    text = "Annotation ID;Annotator;Image;Choice;Lead Time\n1;1;0.jpg;a;1\n2;1;1.jpg;b;2\n"
    flags = "file,a,b\n0.jpg,+1,\N{MINUS SIGN}1\n1.jpg,-1.0,1\n"
    create_export({"a.csv": text, "b.csv": flags}, ["0.jpg", "1.jpg"])
    assert read_labels("d/a.csv") == read_labels("d/b.csv") == {"0.jpg": ["a"], "1.jpg": ["b"]}


def test_minus_one_is_a_class_in_a_label_column():
    create_export({"a.csv": "file,label\n0.jpg,1\n1.jpg,-1\n"}, ["0.jpg", "1.jpg"])
    assert read_labels() == {"0.jpg": ["1"], "1.jpg": ["-1"]}


REGION = {"from_name": "box", "original_width": 9, "value": {"rectanglelabels": ["a"]}}
COCO_TEXT = json.dumps({"images": [{"file_name": name} for name in EXAMPLES], "annotations": []})
CVAT_PREFIX = "<annotations><version>1.1</version>"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metadata.jsonl", '{"file_name": "porch/0.jpg"}\n{"file', "line 2 is not valid JSON"),
        ("metadata.jsonl", '{"path": "porch/0.jpg"}', "line 1 has no `file_name`"),
        ("metadata.jsonl", '{"file_name": "0.jpg", "objects": {"bbox": []}}', "bounding boxes"),
        ("metadata.jsonl", '{"file_name": "0.jpg", "label": {"a": 1}}', "expected a label"),
        ("info.labels", '{"version": 2}', "`version` 1"),
        ("info.labels", '{"version": 1, "files": [{"boundingBoxes": [{}]}]}', "bounding boxes"),
        ("a.csv", "TRAIN,gs://b/porch/0.jpg,cat,0.1,0.1,,,0.9,0.9,,", "bounding boxes"),
        ("a.csv", "file,a,b\n0.jpg,1,-1\n1.jpg,0,1\n", "-1 may mean uncertain"),
        ("a.csv", "file,a,b\n0.jpg,1,-1\n1.jpg,-1,1\n2.jpg,1,-1\n3.jpg,l,1", "got 'l'"),
        ("a.json", '// x\n[{"annotation_id": 1, "image": "a-0.jpg"}]', "not in a supported"),
        ("a.csv", "annotation_id,annotator,image,size,hue\n1,1,0.jpg,a,b", "could be in size, hue"),
        ("a.csv", 'annotation_id,annotator,image,label\n1,1,0.jpg,"[{""x"":1}]"', "regions"),
        (
            "a.json",
            json.dumps([{"data": {"image": "0.jpg"}, "annotations": [{"result": [REGION]}]}]),
            "regions",
        ),
        ("a.json", json.dumps([create_label_studio_task("0.jpg", ["a"])])[:-2], "not valid JSON"),
        ("a.json", COCO_TEXT, "not in a supported annotation format"),
        ("labels.txt", "0.jpg red\n1.jpg blue\n2.jpg red", "not in a supported annotation format"),
        ("a.xml", f'{CVAT_PREFIX}<image name="0.jpg"><box/></image></annotations>', "shapes"),
        ("a.xml", f'{CVAT_PREFIX}<image name="0.jpg">', "not valid XML"),
    ],
)
def test_unusable_annotations_are_not_replaced_by_directory_names(name, text, cause):
    create_export({name: text})
    with pytest.raises(DataError, match=f"d.{name}: .*{cause}"):
        read_dataset(ROOT)


def test_xml_entities_are_never_expanded():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    body = f'{CVAT_PREFIX}<image name="0.jpg"><tag label="&e9;"/></image></annotations>'
    create_export({"a.xml": f'<!DOCTYPE annotations [<!ENTITY e0 "x">{entities}]>{body}'})
    with limit_allocations(5 << 20), pytest.raises(DataError, match="DOCTYPE"):
        read_dataset(ROOT)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("package.json", '{"label": "icon.png"'),
        ("files.txt", "\n".join(EXAMPLES)),
        ("labels.json", json.dumps({name: name.split("/")[0] for name in EXAMPLES})),
        (
            "metadata.jsonl",
            writers.format_json_lines({"file_name": n, "text": n * 2} for n in EXAMPLES),
        ),
        (
            "out.jsonl",
            writers.format_json_lines(
                {"source": n, "label": "a", "unknown": False} for n in EXAMPLES
            ),
        ),
    ],
)
def test_file_with_no_other_labels_leaves_class_directories_in_use(name, text):
    create_export({name: text})
    assert read_class_splits(ROOT) == [("garage", "train"), ("porch", "train")]
    assert name in str(read_dataset(ROOT).issues)


@pytest.mark.parametrize("directory", ["d", "d/images", "d/train"])
@pytest.mark.parametrize(
    ("template", "class_names"),
    [
        ("{}.{}.jpg", ["cat", "dog"]),
        ("{}_{}.jpg", ["great_dane", "great_pyrenees", "pug"]),
        ("{}_dig{}_20260304.jpg", ["3", "7.5", "NaN"]),
        ("{} ({}).jpg", ["Größe", "red wine"]),
    ],
)
def test_file_name_prefixes_are_labels_without_class_directories(directory, template, class_names):
    expected = {
        f"{directory}/{template.format(name, index)}": (name, "train")
        for name in class_names
        for index in range(3)
    }
    create_files(*expected)
    assert read_assignments(ROOT) == expected


@pytest.mark.parametrize("prefixes", [("IMG", "DSC"), ("2025", "2026"), ("good/left", "good/top")])
def test_camera_prefixes_and_prefixes_within_a_class_are_not_labels(prefixes):
    create_files(*(f"d/{prefix}_{index}.jpg" for prefix in prefixes for index in range(5)))
    assert {sample.label for sample in read_dataset(ROOT).samples} <= {"good"}


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "unlabelled"])
def test_placeholder_class_is_unlabeled_and_reported(name):
    create_image_directories("d/cat", "d/dog", f"d/{name}", "e/label", f"e/{name}")
    create_files("f/0.jpg", "f/1.jpg", "f/2.jpg")
    Path("f/_classes.csv").write_text(
        f"filename,cat,dog,{name}\n0.jpg,1,0,0\n1.jpg,0,1,0\n2.jpg,0,0,1"
    )
    expected = [("cat", "train"), ("dog", "train"), (None, "unlabelled")]
    assert read_class_splits("d") == read_class_splits("f") == expected
    assert get_case_texts(read_dataset("d"), "unlabeled_classes") == [f"{name} (3)"]
    assert (name, "train") in read_class_splits("e")
