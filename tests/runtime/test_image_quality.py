import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.images.quality import detect_quality_issue, is_monochrome
from tests.support import COLORS, make_test_image


@pytest.mark.parametrize("image_size", [28, 224])
@pytest.mark.parametrize(
    ("mean", "noise_std", "expected_issue"),
    [
        (0, 0, "too dark"),
        (10, 6, "too dark"),
        (255, 2, "too bright"),
        ((0, 0, 255), 0, "blank"),
        (120, 4, "blank"),
        (128, 70, "noise"),
    ],
)
def test_featureless_image_has_quality_issue(mean, noise_std, expected_issue, image_size):
    pixels = np.random.default_rng(0).normal(mean, noise_std, (image_size, image_size, 3))
    assert detect_quality_issue(pixels.clip(0, 255).astype(np.uint8)) == expected_issue


def test_smooth_gradient_is_reported_as_covered_lens():
    rows, columns = np.ogrid[:224, :224]
    gradient = np.exp(-((rows - 60) ** 2 + (columns - 40) ** 2) / 200**2)[..., None] * (140, 40, 25)
    pixels = np.random.default_rng(0).normal(gradient + 8, 2).astype(np.uint8)
    assert detect_quality_issue(pixels) == "covered"


@given(color=st.sampled_from(list(COLORS)), seed=st.integers(0, 10_000), gain=st.floats(0.1, 1.5))
def test_underexposed_noisy_scene_has_no_quality_issue(color, seed, gain):
    pixels = np.random.default_rng(seed).normal(make_test_image(color, seed, (224, 224)) * gain, 6)
    assert detect_quality_issue(pixels.clip(0, 255).astype(np.uint8)) is None


@given(st.integers(0, 1000), st.sampled_from([(1, 1, 1), (1.25, 0.8, 1.2), (1.1, 0.9, 1.1)]))
def test_night_mode_frame_is_monochrome_unless_it_has_a_colored_lamp(seed, cast):
    gray = make_test_image("red", seed, (224, 224))[..., 1:2]
    pixels = np.random.default_rng(seed).normal(gray * cast, 4).clip(0, 255).astype(np.uint8)
    assert is_monochrome(pixels)
    pixels[100:108, 100:108] = (40, 200, 40)
    assert not is_monochrome(pixels)
