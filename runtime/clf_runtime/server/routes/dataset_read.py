"""Routes that read a dataset directory."""

from collections import Counter
from collections.abc import Container
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY
from clf_runtime.dataset.editing.directory_index import TRASH_DIRECTORY, DirectoryContents
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.editing.recordings import list_recordings
from clf_runtime.dataset.editing.review_items import ReviewList, get_training_revision
from clf_runtime.dataset.frame_extraction import extract_frames
from clf_runtime.dataset.layout_marker import LAYOUT_MARKER
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_video
from clf_runtime.images.encode import encode_jpeg
from clf_runtime.name_matching import is_normal_class
from clf_runtime.server import inspection
from clf_runtime.server.routes.dataset_files import (
    ClientId,
    FileDescriber,
    create_editor_dependency,
    describe_files,
    load_preview,
    resolve_class_name,
    resolve_file_id,
)
from clf_runtime.server.state import ServerState
from clf_runtime.server.uncertainty_ranking import UncertaintyRanker
from clf_runtime.server.zip_stream import generate_zip_stream

PAGE_SIZE = 120
MAX_REVIEW_ITEMS = 48

_MAX_SUGGESTED_CLASSES = 20
_MAX_LISTED_RENAMES = 20

Offset = Annotated[int, Query(ge=0, lt=2**63)]


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter()
    Editor = Annotated[DatasetEditor, Depends(create_editor_dependency(state))]
    rankers: dict[Path, UncertaintyRanker] = {}

    def resolve_model_classes(editor: DatasetEditor, view: str | None) -> dict[str, str]:
        classifier = state.registry.get_model(view).classifier
        revision = get_training_revision(state.read_active_metrics(view))
        class_names = classifier.spec.class_names if classifier else ()
        return editor.index.resolve_model_classes(class_names, revision)

    @router.get("")
    def get_dataset(
        editor: Editor, view: str | None = None, client_id: ClientId = ""
    ) -> dict[str, Any]:
        """Each class with its counts, and the action that this client can undo and redo."""
        classifier, index = state.registry.get_model(view).classifier, editor.index
        spec = classifier.spec if classifier else None
        labels = dict(zip(spec.class_names, spec.labels, strict=True)) if spec else {}
        with editor.hold_edits():  # The names must be those of the revision.
            renames, layout = index.journal.list_renames(), index.get_layout()
            class_directories = index.get_class_directories()
            model_classes = resolve_model_classes(editor, view)
        classes = []
        for name, directories in class_directories.items():
            trees = {path: index.list_tree(path) for path in directories}
            split_counts: Counter[str] = Counter()
            for path, tree in trees.items():
                split = layout.class_directories[path].split
                split_counts[split] += sum(len(entry.file_names) for entry in tree)
            record = {
                "name": name,
                "label": labels.get(name, name),
                "is_normal": is_normal_class(name),
                "split_counts": split_counts,
            }
            classes.append(record | _count_files(list(chain.from_iterable(trees.values()))))
        missing_names = set(model_classes.values()) - class_directories.keys()
        history = editor.get_history(client_id)
        stacks = {"undo": history.undo_stack, "redo": history.redo_stack}
        return {
            "directory": str(editor.root),
            "revision": renames[-1].revision if renames else 0,
            "renames": [
                {"revision": item.revision, "old_name": item.old_name, "new_name": item.new_name}
                for item in renames[-_MAX_LISTED_RENAMES:]
            ],
            "classes": classes,
            "missing_classes": sorted(missing_names)
            if len(labels) <= _MAX_SUGGESTED_CLASSES
            else [],
            "unlabeled": _count_files(index.list_contents(UNLABELED_DIRECTORY)),
            "trash": _count_files(index.list_contents(TRASH_DIRECTORY)),
        } | {
            key: {"id": stack[-1].id, "description": stack[-1].description} if stack else None
            for key, stack in stacks.items()
        }

    @router.get("/files")
    def list_files(
        editor: Editor,
        name: str,
        revision: int | None = None,
        start: Offset = 0,
        view: str | None = None,
    ) -> dict[str, Any]:
        """A page of a class, of `.bin`, or of `_unlabelled` with the smallest margin first."""
        contents = editor.index.list_contents(resolve_class_name(editor, name, revision))
        classifier, pending_count = state.registry.get_model(view).classifier, 0
        if name == UNLABELED_DIRECTORY and classifier:
            ranker = rankers.setdefault(editor.root, UncertaintyRanker())
            ranking, pending_count = ranker.rank_files(contents, classifier)
            page = dict(islice(ranking, start, start + PAGE_SIZE))
            records, class_names = describe_files(editor, page), resolve_model_classes(editor, view)
            existing_names = editor.index.get_class_directories()
            for record, suggestion in zip(records, page.values(), strict=True):
                if class_name := class_names.get(suggestion.get("predicted_class", "")):
                    record |= suggestion | _describe_suggestion(class_name, existing_names)
        else:
            files = ((entry.directory, file) for entry in contents for file in entry.newest_first)
            page_files = islice(files, start, start + PAGE_SIZE)
            records = describe_files(editor, (Path(*file) for file in page_files))
        return {
            "files": records,
            "total": sum(len(entry.file_names) for entry in contents),
            "page_size": PAGE_SIZE,
            "pending_count": pending_count,
        }

    @router.get("/recordings")
    def list_class_recordings(
        editor: Editor, name: str, revision: int | None = None
    ) -> dict[str, Any]:
        """A class's recordings and clips, each as its first file with a `file_count`."""
        recordings = list_recordings(editor.index, resolve_class_name(editor, name, revision))
        records = describe_files(editor, (recording.paths[0] for recording in recordings))
        return {
            "recordings": [
                record | {"file_count": len(recording.paths)}
                for record, recording in zip(records, recordings, strict=True)
            ]
        }

    @router.get("/inspection")
    def inspect_file(
        editor: Editor,
        file: str,
        options: inspection.Options,
        frame: Offset = 0,
        view: str | None = None,
    ) -> dict[str, Any]:
        """With a prediction. `frame` indexes the frames that training takes of a clip."""
        path, frame_count = resolve_file_id(editor, file), None
        if is_video(path):
            frame_paths, error_message = extract_frames(path)
            if not frame_paths:
                raise DataError(error_message or "the clip has no frames")
            path, frame_count = frame_paths[min(frame, len(frame_paths) - 1)], len(frame_paths)
        classifier = state.registry.get_model(view).classifier
        return inspection.inspect_image(path, classifier, options) | {"frame_count": frame_count}

    @router.get("/picture", response_class=Response)
    def get_preview(
        editor: Editor, file: str, size: Annotated[int, Query(ge=16, le=1600)] = 200
    ) -> Response:
        """A file as a JPEG. The web UI adds its `mtime` to the URL, so this may be cached."""
        content = encode_jpeg(load_preview(resolve_file_id(editor, file), size))
        return Response(content, 200, {"Cache-Control": "private, max-age=3600"}, "image/jpeg")

    @router.get("/review")
    def list_review_items(editor: Editor, view: str | None = None) -> dict[str, Any]:
        """The first of the active model's unresolved label issues and audit issues, with totals."""
        review = ReviewList(editor.index, state.read_active_metrics(view))
        suspects, audit_issues = review.list_label_issues(), review.list_audit_issues()
        describe_file = FileDescriber(editor).describe_file
        existing_names = editor.index.get_class_directories()
        return {
            "label_issue_count": len(suspects),
            "label_issues": [
                describe_file(path) | _describe_suggestion(suggested_label, existing_names)
                for path, suggested_label in suspects[:MAX_REVIEW_ITEMS]
            ],
            "audit_issues": [
                {
                    "title": title,
                    "group_count": len(groups),
                    "groups": [
                        {"files": list(map(describe_file, paths)), "error": error_message}
                        for paths, error_message in groups[:MAX_REVIEW_ITEMS]
                    ],
                    "line_count": len(lines),
                    "lines": lines[:MAX_REVIEW_ITEMS],
                }
                for title, groups, lines in audit_issues
            ],
        }

    @router.get("/pictures.zip", response_class=StreamingResponse)
    def download_dataset(editor: Editor) -> StreamingResponse:
        """Every labeled image and video, for `clf-train` on another machine."""
        directories = chain.from_iterable(editor.index.get_class_directories().values())
        contents = [entry for path in directories for entry in editor.index.list_tree(path)]
        paths = (entry.directory / name for entry in contents for name in entry.newest_first)
        headers = {"Content-Disposition": 'attachment; filename="pictures.zip"'}
        parents = {parent for entry in contents for parent in entry.directory.parents}
        markers = (path / LAYOUT_MARKER for path in parents if path.is_relative_to(editor.root))
        stream = generate_zip_stream(
            editor.root, chain(paths, filter(editor.index.is_inside_root, markers))
        )
        return StreamingResponse(stream, 200, headers, "application/zip")

    return router


def _describe_suggestion(class_name: str, existing_names: Container[str]) -> dict[str, Any]:
    return {"predicted_class": class_name, "is_new_class": class_name not in existing_names}


def _count_files(contents: list[DirectoryContents]) -> dict[str, Any]:
    video_count = sum(entry.video_count for entry in contents)
    return {
        "image_count": sum(len(entry.file_names) for entry in contents) - video_count,
        "video_count": video_count,
        "version": f"{hash(tuple((entry.directory, entry.file_names) for entry in contents)):x}",
    }
