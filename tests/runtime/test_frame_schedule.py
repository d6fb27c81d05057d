"""The rate limit holds whatever a stream's keyframe intervals are."""

from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.video.frame_schedule import FrameSchedule

STREAM_FPS = 25


def list_due_indices(fps, keyframe_intervals):
    keyframe_indices, schedule, due_indices = (
        {0, *accumulate(keyframe_intervals)},
        FrameSchedule(fps),
        [],
    )
    for index in range(sum(keyframe_intervals)):
        schedule.record_packet(index in keyframe_indices, index / STREAM_FPS)
        if schedule.try_acquire(index / STREAM_FPS):
            due_indices.append(index)
    return due_indices


@given(st.floats(0.1, 5), st.lists(st.integers(1, 150), min_size=10, max_size=40))
def test_rate_is_as_requested(fps, keyframe_intervals):
    due_indices = list_due_indices(fps, keyframe_intervals)
    expected_count = fps * sum(keyframe_intervals) / STREAM_FPS
    assert len(due_indices) == pytest.approx(expected_count, abs=2)
    assert np.diff(due_indices).max(initial=0) <= 2.1 * STREAM_FPS / fps + 1


@given(st.floats(0.1, 2), st.integers(1, 100))
def test_only_keyframes_are_due_if_they_are_frequent_enough(fps, keyframe_interval):
    fps = min(fps, STREAM_FPS / keyframe_interval)
    due_indices = list_due_indices(fps, [keyframe_interval] * (2000 // keyframe_interval))
    settled_indices = [index for index in due_indices if index >= 2 * keyframe_interval]
    assert settled_indices and all(index % keyframe_interval == 0 for index in settled_indices)
