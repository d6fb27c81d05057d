import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.errors import ModelError
from clf_runtime.spec import InputSpec, ModelSpec, Target
from tests.strategies import json_values

SPEC = ModelSpec(
    ("a", "b"),
    InputSpec(8, 8, sample_range=(0, 1023)),
    novelty_threshold=1.5,
    targets=(Target("recall", "a", 0.9),),
)


@given(st.lists(st.text(min_size=1), min_size=1))
def test_spec_round_trips_through_json(labels):
    spec = ModelSpec(tuple(labels), SPEC.input)
    assert ModelSpec.from_json(spec.to_json()) == spec


@given(st.data(), json_values)
def test_corrupt_spec_is_rejected_or_valid(drawer, value):
    stored = json.loads(SPEC.to_json())
    section = drawer.draw(st.sampled_from([stored, stored["input"], stored["targets"][0]]))
    section[drawer.draw(st.sampled_from(sorted(section)))] = value
    with suppress(ModelError):
        spec = ModelSpec.from_json(json.dumps(stored))
        assert ModelSpec.from_json(spec.to_json()) == spec


def test_newer_format_version_error_says_to_upgrade():
    with pytest.raises(ModelError, match=r"version 4.*upgrade"):
        ModelSpec.from_json('{"format_version": 4}')
