"""CVAT's exports: the tags of "CVAT for images", and the text files of "ImageNet".

With images included, an ImageNet export is class directories, and `no_label` is unlabeled.
"""

import re
from xml.etree import ElementTree

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.formats.source import (
    AnnotationSource,
    create_detection_error,
    parse_labels,
)
from clf_runtime.dataset.tables.table import Row, Table
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_image
from clf_runtime.label_files import read_name_map

CLASS_NAMES_FILE = "synsets.txt"

_ROOT_ELEMENT = re.compile(r"<annotations>\s*<version>")
_LIST_LINE = re.compile(r'(?:"(?P<stem>[^"]+)")?(?P<name>\S*)(?P<indices>(?:\s+[0-9]{1,9})*)')


def read_xml(source: AnnotationSource) -> Table | None:
    if not _ROOT_ELEMENT.search(source.text):
        return None
    # Entities can only be declared in a DTD, so without one nothing expands and nothing is fetched.
    if "<!DOCTYPE" in source.text:
        raise DataError("it has a DOCTYPE declaration, which CVAT does not write; remove it")
    try:
        root = ElementTree.fromstring(source.text.lstrip())
    except ElementTree.ParseError as error:
        raise DataError(f"it is not valid XML ({error})") from error
    images, rows = root.findall("image"), []
    for number, image in enumerate(images, 1):
        name = image.get("name", "")
        labels = parse_labels([tag.get("label") for tag in image.findall("tag")], f"image {number}")
        split = parse_split(image.get("subset", ""))
        rows.append(Row(number, name, labels, split, name.rpartition("/")[2]))
    if not any(row.labels for row in rows):
        if any(map(len, images)) or root.find("track") is not None:
            raise create_detection_error("shapes and no tags")
        raise DataError("no image has a tag; export it again after tagging the images")
    task_ids = [image.get("task_id", "") for image in images]
    columns = {"task_id": task_ids} if any(task_ids) else {}
    return Table(source.path, rows, "CVAT tags", columns, "image")


def read_imagenet_list(source: AnnotationSource) -> Table | None:
    """Each line is a file name and zero or more indices into `CLASS_NAMES_FILE`."""
    names_path = source.path.with_name(CLASS_NAMES_FILE)
    if not names_path.is_file() or source.path == names_path:
        return None
    matches = [(number, _LIST_LINE.fullmatch(line)) for number, line in source.iterate_lines()]
    if not any(match and match["indices"] and is_image(match["name"]) for _, match in matches):
        return None
    class_names, rows = read_name_map(names_path), []
    for number, match in matches:
        if not match:
            raise DataError(f"line {number} is not a file name followed by class indices")
        indices = match["indices"].split()
        if invalid_indices := [index for index in indices if index not in class_names]:
            raise DataError(
                f"line {number}: class index {invalid_indices[0]} is not in {CLASS_NAMES_FILE}, "
                f"which has {len(class_names)} names"
            )
        name, labels = (match["stem"] or "") + match["name"], map(class_names.__getitem__, indices)
        rows.append(Row(number, name, tuple(labels), None, name.rpartition("/")[2]))
    return Table(source.path, rows, "CVAT's ImageNet format", class_names_path=names_path)
