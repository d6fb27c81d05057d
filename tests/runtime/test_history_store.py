import math
import shutil
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime import ClfError, View
from clf_runtime.history import queries, retention
from clf_runtime.history import recorder as recorder_module
from clf_runtime.history.database import (
    DATABASE_NAME,
    open_for_reading,
    open_for_writing,
    read_value,
)
from clf_runtime.history.queries import EventFilter
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.history.retention import RetentionPolicy
from clf_runtime.history.writer import Event, HistoryWriter, Instant
from clf_runtime.video.frames import Frame
from tests.support import make_test_image, wait_until

HOUR, DAY = 3600, 86400
START_TIME = 20_000 * DAY
DIRECTORY = Path("history")


def make_instant(seconds, jump_seconds=0):
    return Instant(START_TIME + seconds + jump_seconds, seconds)


def make_change(seconds, state, view="a", **fields):
    return Event("state", view, {}, True, state, instant=make_instant(seconds), **fields)


def create_writer():
    """Return a writer of an empty database. The examples of a property test share a directory."""
    connection = open_for_writing(DIRECTORY)
    connection.executescript("DELETE FROM events; DELETE FROM hourly_states")
    return HistoryWriter(connection)


def read_events(connection, limit=10_000):
    return queries.list_events(connection, EventFilter(), limit)


def read_timeline(connection, start_seconds=0, end_seconds=DAY):
    return queries.read_timelines(connection, START_TIME + start_seconds, START_TIME + end_seconds)[
        0
    ]


@pytest.fixture
def writer():
    writer = create_writer()
    yield writer
    writer.connection.close()


def test_version_1_schema_keeps_its_names(writer):
    tables = ("events", "snapshots", "hourly_states", "hourly_predictions")
    columns = [
        " ".join(row[1] for row in writer.connection.execute(f"PRAGMA table_info({table})"))
        for table in tables
    ]
    assert columns == [
        "id view type time end_time state record",
        "event_id jpeg",
        "hour view state seconds",
        "hour view prediction_count unknown_count",
    ]
    assert read_value(writer.connection, "PRAGMA user_version") == 1
    assert writer.connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


@pytest.mark.parametrize(
    ("pragma", "message"),
    [("user_version = 2", "version 2"), ("application_id = 0", "another program")],
)
def test_unsupported_database_is_refused_and_unchanged(pragma, message):
    with closing(open_for_writing(DIRECTORY)) as connection:
        connection.execute(f"PRAGMA {pragma}")
    content = (DIRECTORY / DATABASE_NAME).read_bytes()
    with pytest.raises(ClfError, match=message):
        HistoryRecorder(DIRECTORY, RetentionPolicy(DIRECTORY, 14))
    assert (DIRECTORY / DATABASE_NAME).read_bytes() == content


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["x", "y'); --", "\udcff"]), st.integers(300, 9000), st.booleans()
        ),
        min_size=1,
        max_size=9,
    )
)
def test_durations_and_spans_match_the_changes(changes):
    writer, seconds, expected_seconds, expected_spans = create_writer(), 0, Counter(), []
    with closing(writer.connection):
        for state, duration, is_flushed in changes:
            now = make_instant(seconds + duration // 2) if is_flushed else None
            writer.write_batch([make_change(seconds, state)], {}, now, ["a"])
            stored_state = state.replace("\udcff", "\\udcff")
            expected_seconds[stored_state] += duration
            expected_spans.append(
                (START_TIME + seconds, START_TIME + seconds + duration, stored_state)
            )
            seconds += duration
        writer.write_batch([], {}, make_instant(seconds))
        writer.write_batch([], {}, make_instant(seconds + 100))  # The view is no longer active.
        timeline = read_timeline(writer.connection)
        assert dict(timeline["state_seconds"]) == expected_seconds
        assert timeline["spans"] == expected_spans
        first_hour = read_timeline(writer.connection, 0, HOUR)["state_seconds"]
        assert sum(dict(first_hour).values()) == min(seconds, HOUR)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from("ab")), max_size=12),
    st.integers(1, 4),
    st.sampled_from([None, "a"]),
)
def test_pages_list_each_matching_event_once(times_and_views, page_size, view):
    writer, event_filter = create_writer(), EventFilter(view, START_TIME + 1, START_TIME + 4)
    with closing(writer.connection) as connection:
        events = [
            Event("trigger", name, {"index": index}, instant=make_instant(seconds))
            for index, (seconds, name) in enumerate(times_and_views)
        ]
        writer.write_batch(events, {})
        records, before_id = [], None
        while page := queries.list_events(connection, event_filter, page_size, before_id):
            records, before_id = records + page, page[-1]["id"]
    expected = [
        (seconds, index)
        for index, (seconds, name) in enumerate(times_and_views)
        if 1 <= seconds < 4 and view in (None, name)
    ]
    assert [(record["time"] - START_TIME, record["index"]) for record in records] == sorted(
        expected, reverse=True
    )


def test_dense_timeline_is_sampled_and_a_brief_state_is_kept(writer):
    changes = [make_change(seconds, "xy"[seconds % 2]) for seconds in range(2 * HOUR)]
    changes += [make_change(10 * HOUR, "brief"), make_change(10 * HOUR + 1, "x")]
    writer.write_batch(changes, {}, make_instant(DAY))
    states = [state for _, _, state in read_timeline(writer.connection)["spans"]]
    assert len(states) < 30 and states[-2:] == ["brief", "x"]


@pytest.mark.parametrize("jump_seconds", [-400 * DAY, 400 * DAY])
def test_clock_jump_adds_no_duration_and_expires_nothing(writer, jump_seconds):
    policy, connection = RetentionPolicy(DIRECTORY, 14), writer.connection
    policy.delete_expired_rows(connection, make_instant(0))
    writer.write_batch([make_change(0, "x")], {})
    for seconds in (30, 60):
        now = make_instant(seconds, jump_seconds)
        policy.delete_expired_rows(connection, now)
        writer.write_batch([], {}, now, ["a"])
    assert sorted(event["type"] for event in read_events(connection)) == ["clock", "state"]
    assert read_timeline(connection)["state_seconds"] == [("x", 30)]
    assert read_timeline(connection, jump_seconds, jump_seconds + DAY)["state_seconds"] == [
        ("x", 30)
    ]


def test_retention_deletes_old_events_and_keeps_a_current_state(writer):
    policy, connection = RetentionPolicy(DIRECTORY, 2), writer.connection
    changes = [make_change(0, "old", snapshot=bytes(500_000)), make_change(HOUR, "current")]
    writer.write_batch(changes, {(START_TIME, "a", True): 5})
    for day in range(1, 5):
        policy.delete_expired_rows(connection, make_instant(day * DAY))
        writer.write_batch([], {}, make_instant(day * DAY), ["a"])
    assert [event["state"] for event in read_events(connection)] == ["current"]
    assert queries.read_timelines(connection, START_TIME, START_TIME + DAY) == []
    assert read_value(connection, "PRAGMA page_count") < 30


@pytest.mark.parametrize("is_disk_low", [False, True])
def test_size_limit_deletes_the_oldest_snapshots_first(writer, is_disk_low, monkeypatch):
    if is_disk_low:
        monkeypatch.setattr(retention, "MIN_FREE_BYTES", math.inf)
        monkeypatch.setattr(retention, "_MIN_LOW_DISK_BYTES", 1_000_000)
    policy = RetentionPolicy(DIRECTORY, 14, 10**9 if is_disk_low else 1_000_000)
    for seconds in range(300):
        writer.write_batch([make_change(seconds, "x", snapshot=bytes(10_000))], {})
        policy.enforce_size_limit(writer.connection)
    has_snapshots = [event["has_snapshot"] for event in read_events(writer.connection)]
    assert len(has_snapshots) == 300 and has_snapshots == sorted(has_snapshots, reverse=True)
    assert (
        sum(has_snapshots) > 50
        and read_value(writer.connection, "PRAGMA page_count") * 4096 < 1_050_000
    )


def test_size_limit_deletes_the_oldest_events_when_there_is_no_snapshot(writer):
    writer.write_batch([make_change(seconds, "x") for seconds in range(5000)], {})
    RetentionPolicy(DIRECTORY, 14, 300_000).enforce_size_limit(writer.connection)
    events = read_events(writer.connection)
    assert 0 < len(events) < 5000 and events[0]["time"] == START_TIME + 4999


def add_change(recorder, state):
    image = make_test_image("red", size=(320, 240))
    recorder.add_event(Event("state", "a", {}, True, state), View(0), Frame("c", image))


def read_recorded_events():
    with open_for_reading(DIRECTORY) as connection:
        return read_events(connection)[::-1]


def test_events_are_stored_once_after_a_full_disk(caplog, monkeypatch):
    monkeypatch.setattr(recorder_module, "_MAX_UNWRITTEN_SNAPSHOT_BYTES", 30_000)
    with closing(HistoryRecorder(DIRECTORY, RetentionPolicy(DIRECTORY, 14))) as recorder:
        recorder.set_active_views({"a"})
        recorder.flush(20)
        recorder._writer.connection.execute("PRAGMA max_page_count = 1")  # Writes get SQLITE_FULL.
        for index in range(20):
            add_change(recorder, str(index))
        wait_until(lambda: recorder.error_message)
        recorder.flush(20)
        assert caplog.text.count("disk is full") == 1
        recorder._writer.connection.execute("PRAGMA max_page_count = 100000")
        wait_until(lambda: not recorder.error_message)
    events = read_recorded_events()
    assert [event["state"] for event in events] == list(map(str, range(20)))
    assert events[-1]["has_snapshot"] and not events[0]["has_snapshot"]


def test_recording_resumes_in_an_unusable_or_removed_directory():
    DIRECTORY.write_text("a file")
    with closing(HistoryRecorder(DIRECTORY, RetentionPolicy(DIRECTORY, 14))) as recorder:
        add_change(recorder, "x")
        wait_until(lambda: recorder.error_message)
        DIRECTORY.rename("moved")
        wait_until(lambda: not recorder.error_message)
        assert [event["state"] for event in read_recorded_events()] == ["x"]
        shutil.rmtree(DIRECTORY)
        add_change(recorder, "y")
    assert [event["state"] for event in read_recorded_events()] == ["y"]


def test_blocked_disk_blocks_no_caller_and_queues_few_frames(monkeypatch):
    is_blocked, is_released = threading.Event(), threading.Event()
    policy = RetentionPolicy(DIRECTORY, 14)
    monkeypatch.setattr(
        policy, "enforce_size_limit", lambda _: (is_blocked.set(), is_released.wait(60))
    )
    monkeypatch.setattr(recorder_module, "_MAX_QUEUED_FRAME_BYTES", 3 * 320 * 240 * 3)
    with closing(HistoryRecorder(DIRECTORY, policy)) as recorder:
        assert is_blocked.wait(20)
        for _ in range(10):
            add_change(recorder, "x")
        assert read_recorded_events() == []
        is_released.set()
    assert [event["has_snapshot"] for event in read_recorded_events()] == [True] * 3 + [False] * 7
