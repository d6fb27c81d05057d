"""Helpers for dataset reader tests. The reader decodes no image, so the files are empty."""

from pathlib import Path

from clf_runtime.dataset.reader import read_dataset


def create_files(*file_names):
    for path in map(Path, file_names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def create_image_directories(*directories, image_count=3):
    create_files(*(f"{name}/{index}.jpg" for name in directories for index in range(image_count)))


def read_assignments(source):
    """Return the (label, split) of each sample, by sample name."""
    samples = read_dataset(source).samples
    return {Path(sample.name).as_posix(): (sample.label, sample.split) for sample in samples}


def read_class_splits(source):
    return sorted(set(read_assignments(source).values()), key=str)


def list_files(editor, class_name):
    tree = editor.index.list_contents(class_name)
    return [contents.directory / name for contents in tree for name in sorted(contents.file_names)]


def read_tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def get_case_texts(manifest, key):
    (issue,) = (issue for issue in manifest.issues if issue.key == key)
    return [case.text for case in issue.cases]
