"""Writers of each annotation format. `examples` maps relative image paths to lists of labels."""

import csv
import io
import json
from pathlib import PurePosixPath
from urllib.parse import quote
from xml.sax.saxutils import quoteattr


def format_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def list_classes(examples):
    return sorted({label for labels in examples.values() for label in labels})


def create_label_studio_task(url, *choice_lists, **data):
    annotations = [
        {"result": [{"from_name": "choice", "type": "choices", "value": {"choices": choices}}]}
        for choices in choice_lists
    ]
    return {"data": {"image": url, **data}, "annotations": annotations}


def create_label_studio_records(examples):
    return [
        {
            "annotation_id": index,
            "annotator": 1 + index % 2,
            "choice": labels[0] if len(labels) == 1 else {"choices": labels},
            "id": index,
            "image": f"/data/upload/3/{index:08x}-{PurePosixPath(name).name}",
            "lead_time": 1.5,
        }
        for index, (name, labels) in enumerate(examples.items(), 1)
    ]


def write_label_studio_json(examples):
    tasks = [
        create_label_studio_task(f"/data/local-files/?d=photos/{quote(name)}", labels)
        for name, labels in examples.items()
    ]
    return {"project-3.json": json.dumps(tasks)}


def write_label_studio_json_min(examples):
    return {"project-3.json": json.dumps(create_label_studio_records(examples), indent=2)}


def write_label_studio_csv(examples):
    records = create_label_studio_records(examples)
    rows = [
        [json.dumps(value) if isinstance(value, dict) else value for value in record.values()]
        for record in records
    ]
    return {"project-3.csv": format_csv([records[0], *rows], quoting=csv.QUOTE_NONNUMERIC)}


def write_cvat_xml(examples):
    images = "".join(
        f'<image name={quoteattr(name)} subset="default">'
        + "".join(f'<tag label={quoteattr(label)} source="manual"/>' for label in labels)
        + "</image>\n"
        for name, labels in examples.items()
    )
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    text = f"{declaration}\n<annotations>\n<version>1.1</version>\n{images}</annotations>"
    return {"annotations.xml": text}


def write_cvat_imagenet(examples):
    classes, lines = list_classes(examples), []
    for name, labels in examples.items():
        stem, _, suffix = name.rpartition(".")
        file_name = f'"{stem}".{suffix}' if " " in stem else name
        lines.append(" ".join([file_name, *(str(classes.index(label)) for label in labels)]))
    return {"default.txt": "\n".join(lines), "synsets.txt": "\n".join(classes)}


def write_hugging_face(examples):
    records = (
        {"file_name": name, "label": labels[0] if len(labels) == 1 else labels}
        for name, labels in examples.items()
    )
    return {"metadata.jsonl": format_json_lines(records)}


def write_edge_impulse(examples):
    files = [
        {"path": name, "category": "split", "label": {"type": "label", "label": label}}
        for name, (label,) in examples.items()
    ]
    return {"info.labels": json.dumps({"version": 1, "files": files})}


def write_vertex_csv(examples):
    rows = (["UNASSIGNED", f"gs://bucket/{name}", *labels] for name, labels in examples.items())
    return {"import.csv": format_csv(rows)}


def write_vertex_json_lines(examples):
    records = (
        {
            "imageGcsUri": f"gs://bucket/{name}",
            "classificationAnnotations": [{"displayName": label} for label in labels],
        }
        for name, labels in examples.items()
    )
    return {"data-00001-of-00001.jsonl": format_json_lines(records)}


def write_signed_flags(examples):
    classes = list_classes(examples)
    rows = (
        [name, *(1 if label in labels else -1 for label in classes)]
        for name, labels in examples.items()
    )
    return {"attributes.csv": format_csv([["image_id", *classes], *rows])}


MULTI_LABEL_WRITERS = [
    write_label_studio_json,
    write_label_studio_json_min,
    write_label_studio_csv,
    write_cvat_xml,
    write_cvat_imagenet,
    write_hugging_face,
    write_vertex_csv,
    write_vertex_json_lines,
    write_signed_flags,
]
WRITERS = [*MULTI_LABEL_WRITERS, write_edge_impulse]


def save_files(root, texts, encoding="utf-8", newline="\n"):
    """Return the path of the first file, which has the labels."""
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding, newline=newline)
    return root / next(iter(texts))
