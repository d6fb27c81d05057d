import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime import ClfError, Prediction, View
from clf_runtime.defaults import MAX_KEEP_STATE_SECONDS
from clf_runtime.live.temporal_filters import StateDebouncer


def debounce_states(states, policy, interval_seconds=1, hold_seconds=0):
    """Return the index of each change, with its state, and each prediction's held state."""
    debouncer, changes, held_states = StateDebouncer(hold_seconds, policy), [], []
    for index, state in enumerate(states):
        prediction = Prediction("c", state, unknown=state == "?", time=index * interval_seconds)
        if state == "lost":
            prediction = Prediction("c", event=state)
        if debouncer.update_state(prediction):
            changes.append((index, prediction.state))
        held_states.append(debouncer.add_held_state(prediction).to_record().get("held_state"))
    return changes, held_states


def test_keep_state_hides_a_short_unknown_period():
    assert debounce_states("a??ab", "keep-state") == (
        [(0, "a"), (4, "b")],
        [None, "a", "a", None, None],
    )
    assert debounce_states("a??a", "report") == ([(0, "a"), (1, "unknown"), (3, "a")], [None] * 4)


def test_keep_state_keeps_nothing_from_before_a_lost_camera():
    changes, held_states = debounce_states(["a", "?", "lost", "?"], "keep-state")
    assert changes == [(0, "a"), (2, "lost"), (3, "unknown")] and held_states[3] is None


def test_unconfirmed_label_does_not_extend_the_held_state():
    changes, _ = debounce_states("aa????b??", "keep-state", interval_seconds=10, hold_seconds=5)
    assert changes == [(1, "a"), (8, "unknown")]


@given(st.text("ab?", max_size=40), st.integers(1, 40))
def test_state_is_held_exactly_until_the_time_limit(states, interval_seconds):
    _, held_states = debounce_states(states, "keep-state", interval_seconds)
    for index, held_state in enumerate(held_states):
        known_prefix = states[: index + 1].rstrip("?")
        unknown_seconds = (index + 1 - len(known_prefix)) * interval_seconds
        is_held = known_prefix and 0 < unknown_seconds < MAX_KEEP_STATE_SECONDS
        assert held_state == (known_prefix[-1] if is_held else None)


def test_invalid_policy_is_rejected():
    with pytest.raises(ClfError, match="'keep'"):
        View(0, unknown_policy="keep")
