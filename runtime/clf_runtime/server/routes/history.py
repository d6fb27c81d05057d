"""Routes that read the history, and file its snapshots in the dataset."""

import math
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import StreamingResponse

from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.file_io import reserve_temporary_path
from clf_runtime.history import queries
from clf_runtime.history.database import SECONDS_PER_HOUR, floor_to_hour, open_for_reading
from clf_runtime.history.queries import EventFilter, Record
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.server import inspection
from clf_runtime.server.routes.dataset_files import ClientId, describe_files, resolve_class_name
from clf_runtime.server.state import ServerState
from clf_runtime.sinks.formatters import BYTE_ORDER_MARK, format_csv_row, format_local_time

MAX_PAGE_SIZE = 1000
CSV_COLUMNS = (
    *("id", "time", "local_time", "view", "type", "state", "label", "confidence", "unknown"),
    *("reason", "event", "error", "request_id", "model_id"),
)
"""The names and their order are public."""

_FLUSH_TIMEOUT_SECONDS = 1
_MAX_TIMELINE_HOURS = 24 * 366
_MAX_UNIX_TIME = 2**40
_NO_STORE_HEADERS = {"Cache-Control": "no-store"}

EventId = Annotated[int, Query(alias="id", ge=0, lt=2**63)]
UnixTime = Annotated[float | None, Query(ge=0, le=_MAX_UNIX_TIME)]


async def _parse_filter(
    view: str | None = None, since: UnixTime = None, until: UnixTime = None
) -> EventFilter:
    return EventFilter(view or None, since or 0, math.inf if until is None else until)


def create_router(state: ServerState) -> APIRouter:
    router = APIRouter()

    async def get_recorder() -> HistoryRecorder:
        if state.history is None:
            raise HTTPException(404, "there is no history; start with --history-directory")
        return state.history

    def get_view_name(event: Record) -> str | None:
        """The first view stands in for one that has been renamed or removed."""
        view_name = event.get("view")
        return view_name if any(view.name == view_name for view in state.registry.views) else None

    Recorder = Annotated[HistoryRecorder, Depends(get_recorder)]
    Filter = Annotated[EventFilter, Depends(_parse_filter)]

    @router.get("")
    def list_events(
        recorder: Recorder,
        event_filter: Filter,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
        before: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    ) -> dict[str, Any]:
        """Events, newest first. Pass `next` as `before` to get the following page."""
        recorder.flush(_FLUSH_TIMEOUT_SECONDS)
        with open_for_reading(recorder.directory) as connection:
            events = queries.list_events(connection, event_filter, limit + 1, before)
        next_id = events[limit - 1]["id"] if len(events) > limit else None
        return {"events": events[:limit], "next": next_id}

    @router.get("/events.csv", response_class=StreamingResponse)
    def export_events(recorder: Recorder, event_filter: Filter) -> StreamingResponse:
        recorder.flush(_FLUSH_TIMEOUT_SECONDS)
        headers = _NO_STORE_HEADERS | {"Content-Disposition": 'attachment; filename="events.csv"'}
        return StreamingResponse(_generate_csv(recorder, event_filter), 200, headers, "text/csv")

    @router.get("/timeline")
    def get_timeline(
        recorder: Recorder,
        until: UnixTime = None,
        hours: Annotated[int, Query(ge=1, le=_MAX_TIMELINE_HOURS)] = 24,
    ) -> dict[str, Any]:
        """Each view's states and totals, for the `hours` that end at the whole hour `until`."""
        recorder.flush(_FLUSH_TIMEOUT_SECONDS)
        now = time.time()
        end_time = floor_to_hour(now + SECONDS_PER_HOUR if until is None else until)
        start_time = end_time - hours * SECONDS_PER_HOUR
        with open_for_reading(recorder.directory) as connection:
            views = queries.read_timelines(connection, start_time, end_time)
        return {
            "since": start_time,
            "until": end_time,
            "now": now,
            "views": views,
            "error": recorder.error_message,
        }

    @router.get("/snapshot.jpg", response_class=Response)
    def get_snapshot(recorder: Recorder, event_id: EventId) -> Response:
        return Response(_read_snapshot(recorder, event_id)[1], 200, _NO_STORE_HEADERS, "image/jpeg")

    @router.get("/inspection")
    def inspect_snapshot(
        recorder: Recorder, event_id: EventId, options: inspection.Options
    ) -> dict[str, Any]:
        """The snapshot with the active model's prediction, and its copy in the dataset, if any."""
        event, jpeg = _read_snapshot(recorder, event_id)
        view_name, filed_copy = get_view_name(event), None
        if state.registry.get_collect_directory(view_name):
            filed_copy = _describe_filed_copy(state.get_editor(view_name), event)
        classifier = state.registry.get_model(view_name).classifier
        return inspection.inspect_image(jpeg, classifier, options) | {"filed_copy": filed_copy}

    @router.put("/label")
    def label_snapshot(
        recorder: Recorder,
        event_id: EventId,
        name: str,
        revision: int | None = None,
        client_id: ClientId = "",
    ) -> dict[str, Any]:
        """File the snapshot under the class `name`. A copy that is already filed is moved."""
        event, jpeg = _read_snapshot(recorder, event_id)
        editor, file_name = state.get_editor(get_view_name(event)), _build_file_name(event)
        class_name = editor.add_class(resolve_class_name(editor, name, revision), client_id)
        if filed_copy := _find_filed_copy(editor, file_name):
            editor.move_files([filed_copy[0]], class_name, client_id)
        else:
            with reserve_temporary_path(editor.root) as path:
                path.write_bytes(jpeg)
                editor.import_file(class_name, path, file_name, file_name, client_id)
        return {"name": class_name, "filed_copy": _describe_filed_copy(editor, event)}

    return router


def _read_snapshot(recorder: HistoryRecorder, event_id: int) -> tuple[Record, bytes]:
    with open_for_reading(recorder.directory) as connection:
        event = queries.find_event(connection, event_id)
        jpeg = queries.find_snapshot(connection, event_id)
    if event is None or jpeg is None:
        raise HTTPException(404, f"event {event_id} has no snapshot, or it has expired")
    return event, jpeg


def _build_file_name(event: Record) -> str:
    """Like the names of recorded frames, these sort chronologically."""
    event_time = datetime.fromtimestamp(event["time"], timezone.utc)
    return f"{event_time:%Y%m%d-%H%M%S-%f}-event{event['id']}.jpg"


def _find_filed_copy(editor: DatasetEditor, file_name: str) -> tuple[Path, str] | None:
    """Return the path and the class of the file `file_name`."""
    for directory, (class_name, _) in editor.index.get_layout().class_directories.items():
        if (directory / file_name).is_file():
            return directory / file_name, class_name
    return None


def _describe_filed_copy(editor: DatasetEditor, event: Record) -> Record | None:
    filed_copy = _find_filed_copy(editor, _build_file_name(event))
    return filed_copy and describe_files(editor, [filed_copy[0]])[0]


def _generate_csv(recorder: HistoryRecorder, event_filter: EventFilter) -> Iterator[str]:
    """Each page is read on its own, so that a slow client holds no transaction open."""
    yield BYTE_ORDER_MARK + ",".join(CSV_COLUMNS) + "\r\n"
    before_id = None
    while True:
        with open_for_reading(recorder.directory) as connection:
            events = queries.list_events(connection, event_filter, MAX_PAGE_SIZE, before_id)
        if not events:
            return
        rows = (event | {"local_time": format_local_time(event["time"])} for event in events)
        yield "".join(format_csv_row(map(row.get, CSV_COLUMNS)) + "\r\n" for row in rows)
        before_id = events[-1]["id"]
