import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deeptrackjax.core import boxes, cues, memory, patches, views

integer_boxes = st.tuples(*[st.integers(0, 20)] * 2, *[st.integers(1, 20)] * 2)
extract_on_device = jax.jit(views.cut, static_argnums=2)


@given(integer_boxes, integer_boxes)
def test_overlap_equals_pixel_iou(a, b):
    masks = np.zeros((2, 40, 40), bool)
    for mask, (x, y, w, h) in zip(masks, (a, b), strict=True):
        mask[y : y + h, x : x + w] = True
    assert boxes.overlap(np.array(a), np.array(b)) == pytest.approx(masks.all(0).sum() / masks.any(0).sum())


@given(st.tuples(*[st.floats(-1e4, 1e4)] * 2, *[st.floats(0, 1e4)] * 2))
def test_bounded_box_has_area_and_center_in_frame(box):
    clipped = np.asarray(boxes.bounded(jnp.array(box), jnp.array([10.0, 10]), jnp.array([64.0, 48])))
    assert (clipped[2:] >= 4).all() and (clipped[2:] <= [64, 48]).all()
    assert (np.abs(clipped[:2] + clipped[2:] / 2 - [32, 24]) <= [32.001, 24.001]).all()


@given(
    st.tuples(*[st.integers(-40, 40)] * 2, *[st.integers(1, 5)] * 2), st.sampled_from([1, 3]), st.booleans()
)
def test_host_and_device_extract_same_view(window, channels, is_rotated):
    frame = np.random.default_rng(0).integers(256, size=(30, 30, channels), dtype=np.uint8)
    frame, window = np.rot90(frame) if is_rotated else frame, np.reshape(window, (2, 2))
    np.testing.assert_array_equal(
        views.cut(frame, window, 8).pixels, extract_on_device(frame, window, 8).pixels
    )


def test_crop_and_warp_sample_pixel_centers():
    ramp = jnp.arange(20.0) + 100 * jnp.arange(20.0)[:, None]
    np.testing.assert_allclose(patches.crop(ramp, jnp.array([3.0, 5, 4, 4]), 4), ramp[5:9, 3:7], atol=1e-3)
    quarter_turn = jnp.array([[0.0, -4], [4, 0]])
    np.testing.assert_allclose(
        patches.warp(ramp, jnp.array([5.0, 7]), quarter_turn, 4), np.rot90(ramp[5:9, 3:7])
    )


def test_local_normalization_is_invariant_to_brightness_and_contrast():
    image = jax.random.uniform(jax.random.key(0), (16, 16))
    normalized = [cues.normalise_locally(x, 3, 3, 1e-5) for x in (image, 0.3 * image + 0.5)]
    np.testing.assert_allclose(*normalized, atol=5e-3)  # A GPU's products have 10 bits.


def test_memory_keeps_first_and_latest_samples():
    buffer = memory.create(jnp.int32(0), 3)
    for sample in range(1, 6):
        buffer = memory.add(buffer, sample)
    assert sorted(buffer.samples.tolist()) == [0, 4, 5]


def test_memory_ages_are_right_after_wraparound():
    buffer = memory.create(jnp.int32(0), 4)
    for frame in range(1, 9):
        buffer, used = memory.add(buffer, frame), slice(frame + 1)
        ages = np.asarray(memory.ages(buffer, jnp.arange(4)))
        assert buffer.filled == min(frame + 1, 4)
        np.testing.assert_array_equal(ages[used], frame + 1 - np.asarray(buffer.samples)[used])
