"""`precise`: its decisions with stubs for SAM and the base tracker, its mask geometry, and checkpoints."""

import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import deeptrackjax
from deeptrackjax.core import boxes, masks
from deeptrackjax.core.compiler import compile_tracker
from deeptrackjax.core.tracker import Algorithm, Estimate, MutualExclusion, Parts, Redetector
from deeptrackjax.evaluation.contract import stepped
from deeptrackjax.io import hub
from deeptrackjax.trackers.sam2 import algorithm, builder, layers, mask_ops, memory
from deeptrackjax.trackers.sam2.config import PreciseConfig
from deeptrackjax.trackers.sam2.decoder import MaskPredictions

pytestmark = pytest.mark.xdist_group("sam2-stub")

KEY = jax.random.key(0)
INITIAL_BOX = [40, 60, 30, 20]


class StubSam:
    """Segments the red pixels."""

    def encode_image(self, image):
        return 20 * (image[..., 0] - 0.5).reshape(len(image) // 4, 4, -1, 4).mean(axis=(1, 3))

    def decode_with_prompt(self, logits, *_):
        return MaskPredictions(jnp.stack([logits] * 4), jnp.full(4, 0.9), jnp.zeros((4, 1)), logits.max())

    decode_with_memory = decode_with_prompt

    def encode_memory(self, *_, **__):
        return memory.MemoryEntry(jnp.zeros((1, 1)), jnp.zeros(1))


def step_stub_base(box, view):
    """Keeps the box, with the frame's blue level as the confidence."""
    return box, Estimate(box, (view.pixels[0, 0] >> 16) / 255, jnp.bool_(False), jnp.bool_(False)), None


@pytest.fixture(scope="module")
def tracker():
    base = Algorithm(
        view_side=8,
        surroundings=lambda box: box,
        region=lambda box: box,
        start=lambda _weights, _key, _view, box: box,
        advance=step_stub_base,
        correct=lambda _state, _view, box: box,
        redetector=Redetector(8, lambda _: jnp.bool_(False), lambda box: box, lambda box, _: box),
        exclusion=MutualExclusion(1, lambda _: jnp.zeros(5), lambda box, _: box),
    )
    config = PreciseConfig(crop_size=256)
    return compile_tracker("precise", Parts(algorithm.make_algorithm(config, StubSam(), base)))


@pytest.fixture(scope="module")
def initial_state(tracker):
    return tracker.init(KEY, draw_frame(INITIAL_BOX), INITIAL_BOX)


def draw_frame(*red_boxes, is_base_confident=False):
    pixels = np.zeros((240, 400, 3), np.uint8)
    pixels[..., 2] = 255 * is_base_confident
    for x, y, width, height in red_boxes:
        pixels[y : y + height, x : x + width, 0] = 255
    return pixels


def compute_mask_iou(estimate, frame):
    """Returns DAVIS's J between the estimate's mask and the frame's red pixels."""
    true_mask = frame[..., 0] > 0
    return (estimate.mask & true_mask).sum() / (estimate.mask | true_mask).sum()


def test_box_and_mask_match_ground_truth_of_deforming_target(tracker):
    ground_truth = [[40 + 6 * i, 60 - 2 * i, 30 - 2 * i, 20 + 3 * i] for i in range(8)]
    frames = [draw_frame(box) for box in ground_truth]
    estimates = deeptrackjax.track(frames, INITIAL_BOX, tracker)
    for estimate, box, frame in zip(estimates, ground_truth, frames, strict=True):
        np.testing.assert_allclose(estimate.box, box, atol=1)
        assert not estimate.lost and compute_mask_iou(estimate, frame) >= 0.98  # Its corners are rounded.


def test_loose_box_keeps_its_margin(tracker):
    state = tracker.init(KEY, draw_frame(INITIAL_BOX), [37, 58, 36, 24])
    _, estimate = tracker.step(state, draw_frame([45, 60, 30, 20]))
    assert boxes.overlap(np.asarray(estimate.box), np.array([42, 58, 36, 24])) > 0.85


def test_very_loose_box_follows_base_tracker_and_has_masks(tracker):
    loose_box, frame = [20, 40, 70, 60], draw_frame([45, 60, 30, 20])
    _, estimate = tracker.step(tracker.init(KEY, draw_frame(INITIAL_BOX), loose_box), frame)
    assert estimate.box.tolist() == loose_box and compute_mask_iou(estimate, frame) >= 0.95


def test_mask_excludes_nearby_distractor(tracker, initial_state):
    _, estimate = tracker.step(initial_state, draw_frame(INITIAL_BOX, [80, 40, 20, 20]))
    np.testing.assert_allclose(estimate.box, INITIAL_BOX, atol=0.6)
    assert not estimate.mask[:, 75:].any()


def test_occluded_target_is_lost_without_memory_update_and_recovered_far_away(tracker, initial_state):
    state, estimates = stepped(tracker, initial_state, [draw_frame()] * 3)
    assert estimates.lost.all() and not estimates.mask.any() and state.model.bank.entry_count == 1
    _, estimates = stepped(tracker, state, [draw_frame([340, 200, 30, 20])] * 6)
    assert not estimates.lost[-1]
    np.testing.assert_allclose(estimates.box[-1], [340, 200, 30, 20], atol=0.6)


def test_confident_base_tracker_overrides_jump_for_three_frames(tracker, initial_state):
    _, estimates = stepped(tracker, initial_state, [draw_frame([75, 60, 25, 20], is_base_confident=True)] * 5)
    np.testing.assert_allclose(estimates.box[:, 0], [40, 40, 40, 75, 75], atol=0.6)


@pytest.mark.parametrize(("is_base_confident", "run_count"), [(True, 3), (False, 6)])
def test_sam_is_skipped_only_if_base_tracker_is_confident(
    tracker, initial_state, is_base_confident, run_count
):
    frames = [draw_frame(INITIAL_BOX, is_base_confident=is_base_confident)] * 6
    state, estimates = stepped(tracker, initial_state, frames)
    assert state.model.bank.entry_count == 1 + run_count and estimates.mask[:, 70, 55].all()


def test_base_tracker_runs_alone_if_no_mask_fits_box(tracker):
    frame = draw_frame([0, 0, 400, 240])
    _, estimate = tracker.step(tracker.init(KEY, frame, INITIAL_BOX), frame)
    assert estimate.box.tolist() == INITIAL_BOX and not estimate.lost and not estimate.mask.any()


@pytest.mark.parametrize("box", [INITIAL_BOX, [200, 100, 6, 6], [100, 20, 220, 190], [0, 0, 30, 30]])
def test_point_prompt_gives_box_of_object(tracker, box):
    predicted_box = tracker.box_at(draw_frame(box, [360, 200, 20, 20]), np.add(box[:2], 3))
    assert boxes.overlap(predicted_box, np.array(box)) > 0.75


@pytest.mark.parametrize(("point", "message"), [((401, 5), "outside"), ((5, 5), "no object"), ((5,), "two")])
def test_invalid_point_is_rejected(tracker, point, message):
    with pytest.raises(deeptrackjax.InputError, match=message):
        tracker.box_at(draw_frame(), point)


def test_mask_keeps_both_parts_of_target_split_by_occluder():
    logits, region = np.full((32, 32), -5.0), np.float32([100, 50, 64, 32])
    logits[10:20, 4:10] = logits[10:20, 16:22] = logits[28:, 28:] = 5

    @jax.jit
    def select_target(box):
        selected = mask_ops.select_components(logits, mask_ops.rasterize_box(box, region, 32))
        return selected, mask_ops.compute_bounding_box(selected, region)

    selected, box = select_target(np.float32([110, 60, 30, 10]))
    np.testing.assert_allclose(box, [108, 60, 36, 10])
    expected = np.zeros((70, 140), bool)
    expected[60:, 108:120] = expected[60:, 132:] = True
    np.testing.assert_array_equal(
        masks.pasted(masks.Segment(selected, region, np.array([140, 70]))), expected
    )


@pytest.mark.parametrize(("stride", "expected_frames"), [(1, [0, 10, 9, 8]), (4, [0, 10, 9, 5])])
def test_bank_keeps_first_newest_and_strided_frames(stride, expected_frames):
    entries = [memory.MemoryEntry(np.full((1, 1), i), np.full(1, i)) for i in range(11)]
    bank = jax.jit(memory.init_bank, static_argnums=1)(entries[0], 4)
    for entry in entries[1:]:
        bank = jax.jit(memory.add_entry)(bank, entry, stride)
    assert np.ravel(bank.cells).tolist() == expected_frames
    assert np.ravel(bank.pointers).tolist()[:11] == [0, *range(10, 0, -1)]


def test_time_encoding_matches_reference():
    # From `get_1d_sine_pe` in transformers' SAM 2, for the time 0.6 and 12 channels.
    sines = [0.564642, 0.564642, 0.027846, 0.027846, 0.001293, 0.001293]
    cosines = [0.825336, 0.825336, 0.999612, 0.999612, 0.999999, 0.999999]
    np.testing.assert_allclose(layers.encode_times(np.float32([0.6]), 12), [sines + cosines], atol=1e-6)


def replace_embedding(directory, tensor):
    tensors = safetensors.numpy.load_file(directory / hub.WEIGHTS_FILE_NAME)
    del tensors["no_memory_embedding"]
    tensors |= {} if tensor is None else {"no_memory_embedding": tensor.astype(np.float32)}
    safetensors.numpy.save_file(tensors, directory / hub.WEIGHTS_FILE_NAME)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda directory: truncate_file(directory / hub.WEIGHTS_FILE_NAME), "truncated"),
        (lambda directory: replace_embedding(directory, None), "no tensor no_memory_embedding"),
        (lambda directory: replace_embedding(directory, np.zeros(3)), r"shape \(3,\)"),
        (lambda directory: replace_embedding(directory, np.full((1, 1, 16), np.nan)), "NaN"),
        (lambda directory: (directory / "config.json").unlink(), "config.json must be SAM 2.1's"),
        (lambda directory: (directory / "config.json").write_text("{}"), "config.json must be SAM 2.1's"),
    ],
)
def test_corrupt_checkpoint_is_rejected(sam_directory, tmp_path, corrupt_checkpoint, message):
    directory = shutil.copytree(sam_directory, tmp_path / "sam")
    corrupt_checkpoint(directory)
    with pytest.raises(deeptrackjax.InputError, match=message):
        deeptrackjax.make_tracker("precise", weights=directory)


def test_missing_or_corrupt_default_checkpoint_gives_one_line_error(
    sam_directory, tmp_path, monkeypatch, assert_cli_error, dataset
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    arguments = "track", dataset / "Deer" / "img", "--box=10,50,40,30", "--tracker=precise"
    assert_cli_error(f"cannot download {builder.DEFAULT_CHECKPOINT}", *arguments)
    snapshots = tmp_path / "models--facebook--sam2.1-hiera-tiny" / "snapshots"
    shutil.copytree(sam_directory, snapshots / hub.REVISIONS[builder.DEFAULT_CHECKPOINT])
    assert_cli_error("is damaged: delete it", *arguments)
