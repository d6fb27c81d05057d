import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.images.decode import decode_image
from clf_runtime.images.resize import PAD_VALUE, load_image, resize_to_input
from clf_runtime.spec import InputSpec
from tests.support import encode_image, make_test_image

INPUT_SPEC = InputSpec(224, 224)
FIT_MODES = ("stretch", "crop", "pad")


@given(
    source_shape=st.tuples(st.integers(1, 700), st.integers(1, 700)),
    input_shape=st.tuples(st.integers(1, 64), st.integers(1, 64)),
    fit=st.sampled_from(FIT_MODES),
)
def test_uniform_image_keeps_its_value_at_input_size(source_shape, input_shape, fit):
    source = np.full((*source_shape, 3), 200, np.uint8)
    pixels = resize_to_input(source, InputSpec(*input_shape, fit))
    assert pixels.shape == (*input_shape, 3)
    assert 200 in pixels and set(np.unique(pixels)) <= {200, PAD_VALUE}


@pytest.mark.parametrize("shape", [(1080, 1920), (480, 640), (500, 667), (300, 3000)])
@pytest.mark.parametrize("supersampling_ratio", [1, 2.25])
def test_downscaling_is_antialiased(shape, supersampling_ratio):
    stripes = np.zeros((*shape, 3), np.uint8)
    stripes[:, ::2] = 255
    # Bilinear interpolation alone gives a standard deviation of about 70.
    input_spec = InputSpec(224, 224, supersampling_ratio=supersampling_ratio)
    assert resize_to_input(stripes, input_spec)[:, 1:-1].std() < 32


@pytest.mark.parametrize("fit", FIT_MODES)
def test_small_reduction_is_supersampled_only_if_the_spec_says_so(fit):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    bilinear = cv2.resize(pixels, (64, 64))
    direct_spec = InputSpec(64, 64, fit, supersampling_ratio=2.25)
    assert np.array_equal(resize_to_input(pixels, direct_spec), bilinear)
    assert resize_to_input(pixels, InputSpec(64, 64, fit)).std() < 0.9 * bilinear.std()


def test_only_crop_discards_corners():
    frame = np.zeros((300, 600, 3), np.uint8)
    frame[:20, :20] = 255
    max_values = {fit: resize_to_input(frame, InputSpec(64, 64, fit)).max() for fit in FIT_MODES}
    assert max_values == {"stretch": 255, "pad": 255, "crop": 0}


@pytest.mark.parametrize("size", [(640, 480), (667, 501), (1920, 1080), (4000, 3000)])
def test_reduced_jpeg_decoding_approximates_full_decoding(size):
    noise = np.random.default_rng(0).integers(0, 20, (size[1], size[0], 1), np.uint8)
    content = encode_image(make_test_image("green", size=size) + noise, "JPEG", quality=90)
    actual = resize_to_input(load_image(content, INPUT_SPEC), INPUT_SPEC)
    expected = resize_to_input(decode_image(content), INPUT_SPEC)
    assert np.abs(actual.astype(int) - expected).mean() < 0.6
