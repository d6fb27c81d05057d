"""Routes that edit a dataset directory."""

from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request
from starlette.concurrency import run_in_threadpool

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY
from clf_runtime.dataset.editing.class_names import escape_file_name
from clf_runtime.dataset.editing.directory_index import MEDIA_SUFFIXES
from clf_runtime.dataset.editing.editor import DatasetEditor, Reversal
from clf_runtime.dataset.editing.recordings import list_recordings
from clf_runtime.dataset.editing.undo_history import Move
from clf_runtime.errors import DataError
from clf_runtime.file_io import reserve_temporary_path
from clf_runtime.server.routes.dataset_files import (
    ClientId,
    create_editor_dependency,
    describe_files,
    load_preview,
    resolve_class_name,
    resolve_file_id,
)
from clf_runtime.server.state import ServerState
from clf_runtime.server.uploads import receive_body

MAX_IMPORT_BYTES = 2 << 30

_MAX_DESCRIBED_MOVES = 120

FileIds = Annotated[list[str], Body()]
ActionId = Annotated[str | None, Query(alias="step")]
BatchId = Annotated[str, Query(alias="take")]
"""Files that are added with the same batch identifier are undone together."""
LabeledSplit = Literal["train", "val", "test"]
Record = dict[str, Any]


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter()
    Editor = Annotated[DatasetEditor, Depends(create_editor_dependency(state))]
    last_recorded: dict[str | None, tuple[str, object]] = {}

    def get_class_name(editor: Editor, name: str, revision: int | None = None) -> str:
        return resolve_class_name(editor, name, revision)

    ClassName = Annotated[str, Depends(get_class_name)]

    @router.post("/classes")
    def add_class(editor: Editor, name: str, client_id: ClientId = "") -> dict[str, str]:
        return {"name": editor.add_class(name, client_id)}

    @router.patch("/classes")
    def rename_class(
        editor: Editor,
        class_name: ClassName,
        to: str,
        merge: bool = False,
        revision: int | None = None,
        client_id: ClientId = "",
    ) -> dict[str, str]:
        new_name = resolve_class_name(editor, to, revision) if merge else to
        return {"name": editor.rename_class(class_name, new_name, merge, client_id)}

    @router.delete("/classes", status_code=204)
    def remove_class(editor: Editor, class_name: ClassName, client_id: ClientId = "") -> None:
        editor.remove_class(class_name, client_id)

    @router.post("/frames")
    def record_frame(
        editor: Editor,
        class_name: ClassName,
        batch_id: BatchId,
        split: LabeledSplit = "train",
        view: str | None = None,
        client_id: ClientId = "",
    ) -> dict[str, bool]:
        """Save the latest frame, at most once for each batch."""
        result = state.get_live_result(view)
        if result is None or result.frame is None or result.roi_image is None:
            raise HTTPException(409, "there is no live frame to save")
        # A paused video repeats the same image object.
        last_batch_id, last_image = last_recorded.get(view, ("", None))
        if is_new := (last_batch_id != batch_id or last_image is not result.frame.image):
            editor.record_frame(class_name, result.roi_image, batch_id, client_id, split)
            last_recorded[view] = batch_id, result.frame.image
        return {"saved": is_new}

    @router.post("/import")
    async def import_file(
        request: Request,
        editor: Editor,
        class_name: ClassName,
        file: str,
        batch_id: BatchId,
        client_id: ClientId = "",
    ) -> Record:
        """The body is an image or a video, which is stored unmodified unless it is a duplicate."""
        source = PureWindowsPath(file)
        if not source.suffix.lower().endswith(MEDIA_SUFFIXES):
            raise DataError(f"{source.suffix!r} is not the extension of an image or video")

        def store_upload(path: Path) -> Record:
            load_preview(path, 1)
            class_names = list(editor.index.get_class_directories())
            if class_name == UNLABELED_DIRECTORY:
                class_names.append(class_name)
            with editor.hold_edits():
                if duplicate_class := editor.index.find_duplicate(path, class_names):
                    return {"duplicate_in": duplicate_class}
                file_name = escape_file_name(source.stem) + source.suffix
                path = editor.import_file(class_name, path, file_name, batch_id, client_id)
            return {"filed_copy": describe_files(editor, [path])[0]}

        with reserve_temporary_path(editor.root, source.suffix) as temporary_path:
            await receive_body(request, temporary_path, MAX_IMPORT_BYTES)
            return await run_in_threadpool(store_upload, temporary_path)

    @router.post("/move")
    def move_files(
        editor: Editor, files: FileIds, class_name: ClassName, client_id: ClientId = ""
    ) -> Record:
        moves = editor.move_files(_resolve_paths(editor, files), class_name, client_id)
        return _describe_moves(editor, moves)

    @router.post("/split")
    def set_split(
        editor: Editor,
        files: FileIds,
        split: LabeledSplit,
        whole_recordings: bool = False,
        client_id: ClientId = "",
    ) -> Record:
        """With `whole_recordings`, the other frames of each file's recording move too."""
        paths = _resolve_paths(editor, files)
        if whole_recordings:
            paths = _expand_recordings(editor, paths)
        return _describe_moves(editor, editor.set_split(paths, split, client_id))

    @router.post("/remove")
    def remove_files(editor: Editor, files: FileIds, client_id: ClientId = "") -> Record:
        """Move the files to the trash directory."""
        moves = editor.remove_files(_resolve_paths(editor, files), client_id)
        return _describe_moves(editor, moves)

    @router.post("/restore")
    def restore_files(editor: Editor, files: FileIds, client_id: ClientId = "") -> Record:
        moves = editor.restore_files(_resolve_paths(editor, files), client_id)
        return _describe_moves(editor, moves)

    @router.post("/accept", status_code=204)
    def accept_files(editor: Editor, files: FileIds, client_id: ClientId = "") -> None:
        """Resolve a review item without moving its files."""
        editor.accept_files(_resolve_paths(editor, files), client_id)

    @router.post("/undo")
    def undo_action(editor: Editor, action_id: ActionId = None, client_id: ClientId = "") -> Record:
        return _describe_reversal(editor, editor.revert_action(client_id, action_id, is_redo=False))

    @router.post("/redo")
    def redo_action(editor: Editor, action_id: ActionId = None, client_id: ClientId = "") -> Record:
        return _describe_reversal(editor, editor.revert_action(client_id, action_id, is_redo=True))

    @router.delete("/bin", status_code=204)
    def empty_trash(editor: Editor) -> None:
        editor.empty_trash()

    return router


def _resolve_paths(editor: DatasetEditor, file_ids: list[str]) -> list[Path]:
    return list(dict.fromkeys(resolve_file_id(editor, file_id) for file_id in file_ids))


def _expand_recordings(editor: DatasetEditor, paths: list[Path]) -> list[Path]:
    selected_paths, expanded_paths = set(paths), list(paths)
    for class_name in {record["class_name"] for record in describe_files(editor, paths)} - {None}:
        for recording in list_recordings(editor.index, class_name):
            if not selected_paths.isdisjoint(recording.paths):
                expanded_paths += recording.paths
    return list(dict.fromkeys(expanded_paths))


def _describe_reversal(editor: DatasetEditor, reversal: Reversal) -> Record:
    summary = {"description": reversal.description, "skipped_count": reversal.skipped_count}
    return _describe_moves(editor, reversal.moves) | summary


def _describe_moves(editor: DatasetEditor, moves: list[Move]) -> Record:
    """The moved files with their `old_name`, so that the viewer can follow them."""
    sources = {
        target: source for source, target, fingerprint in moves if source and target and fingerprint
    }
    records = describe_files(editor, list(sources)[:_MAX_DESCRIBED_MOVES])
    old_names = map(editor.index.get_relative_name, sources.values())
    pairs = zip(records, old_names, strict=False)
    return {"moves": [record | {"old_name": name} for record, name in pairs]}
