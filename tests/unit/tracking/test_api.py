import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
from PIL import Image

import deeptrackjax
from deeptrackjax import InputError, Mark
from deeptrackjax.core import boxes
from deeptrackjax.core.marks import assign_target_ids
from tests.helpers import STUB_TRACKER

track = functools.partial(deeptrackjax.track, tracker=STUB_TRACKER)


def test_single_box_yields_estimate_per_frame(scene, make_small_tracker, write_frames, tmp_path):
    frames, ground_truth = scene
    results = [estimate.box for estimate in track(iter(frames), ground_truth[0])]
    tracker = make_small_tracker(STUB_TRACKER)
    _, second = tracker.step(tracker.init(jax.random.key(0), frames[0], ground_truth[0]), frames[1])
    assert len(results) == len(frames)
    np.testing.assert_array_equal(results[:2], [ground_truth[0], second.box])
    for source in write_frames(tmp_path / "frames", frames), map(Image.fromarray, frames):
        np.testing.assert_array_equal(
            [estimate.box for estimate in track(source, list(ground_truth[0]))], results
        )


def test_targets_start_at_their_marks(scene):
    frames, ground_truth = scene
    results = list(
        track(frames, [ground_truth[0], Mark(ground_truth[4], frame=4), Mark(ground_truth[8], frame=8, id=5)])
    )
    assert [row[1] is None for row in results[3:5]] == [True, False]
    assert boxes.overlap(np.array([results[-1][id].box for id in (0, 1, 5)]), ground_truth[-1]).min() > 0.7


def test_later_mark_corrects_earlier_box():
    box = [1, 2, 30, 40]
    for marks, ids in [
        ([Mark(box), Mark(box, 10), Mark(box, 30, id=0)], [0, 1, 0]),
        ([Mark(box), Mark(box, id=0)], [1, 0]),
        ([Mark(box, 30, id=0), Mark(box)], [0, 1]),
    ]:
        assert [mark.id for mark in assign_target_ids(marks)] == ids


def test_adding_and_removing_target_leaves_others_unchanged(scene, make_small_tracker):
    frames, ground_truth = scene
    single, pair = (deeptrackjax.Targets(make_small_tracker(STUB_TRACKER)) for _ in range(2))
    for targets in single, pair:
        targets.add(frames[0], ground_truth[0])
    other = pair.add(frames[0], [120, 20, 30, 30])
    assert list(pair.step(frames[1])) == [0, 1] and list(single.step(frames[1])) == [0]
    pair.remove(other)
    np.testing.assert_array_equal(pair.step(frames[2])[0].box, single.step(frames[2])[0].box)
    with pytest.raises(InputError, match="no target 1"):
        pair.correct(other, frames[2], ground_truth[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame / 255, "must be uint8"),
        (lambda frame: frame.astype(np.uint16), "must be uint8"),
        (lambda frame: frame.transpose(2, 0, 1), "must have shape"),
        (lambda frame: frame[:100], "frames before it are 200x140"),
        (lambda frame: np.broadcast_to(np.uint8(0), (20000, 20000)), "past the limit"),
    ],
)
def test_track_rejects_ambiguous_frame(scene, change, message):
    frames, ground_truth = scene
    with pytest.raises(InputError, match=message):
        list(track([frames[0], change(frames[1])], ground_truth[0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "kcf"}, "the trackers are fast, robust, precise, dlt"),
        ({"speed": 2}, "unknown setting 'speed'; the settings are .*cells"),
        ({"cells": 1.5}, "cells must be of type int"),
        ({"loss": "hinge"}, "give plain, structural"),
        ({"loss": "no_such_module:loss"}, "cannot load"),
        ({"loss": lambda score, overlap: (score - overlap).mean()}, "one value per candidate"),
        ({"loss": lambda score, overlap: jnp.log(score)}, "returns NaN"),
        ({"loss": lambda score, overlap: jnp.sqrt(score**2 * overlap)}, "gradient"),
        ({"name": "dlt", "loss": lambda score, overlap: score - jax.lax.top_k(score, 20)[0][-1]}, "on 10 "),
        ({"name": "dlt", "particles": 10**10}, "particles must be at most 20000"),
        ({"name": "deeptrack", "pool_size": 10**7}, "pool_size must be at most 1000"),
        ({"name": "deeptrack", "cues": ["gradient"] * 1000}, "at most 16 items"),
        ({"name": "dlt", "update_every": 10**400}, "at most 2147483647"),
        ({"name": "deeptrack", "weights": "some.safetensors"}, "takes no weights"),
        ({"name": "dlt", "preset": "quick"}, "unknown preset 'quick'; dlt has paper"),
        ({"name": 3}, "a name or a TrackerSpec"),
    ],
)
def test_make_tracker_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        deeptrackjax.make_tracker(**arguments)


def test_track_rejects_too_many_targets_eagerly(scene):
    with pytest.raises(InputError, match="limit of 1000"):
        track(scene[0], [scene[1][0]] * 1001)


def test_track_reads_tiff_channel_and_slice(scene, tmp_path):
    frames, ground_truth = scene
    stack = np.zeros((4, 2, 2, *frames.shape[1:3]), np.uint8)
    stack[:, 1, 0] = frames[:4, ..., 1]
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
    *_, last = track(tmp_path / "a.tif", ground_truth[0], channel=0, slice=1)
    assert not last.lost and boxes.overlap(last.box, ground_truth[3]) > 0.7
    with pytest.raises(InputError, match="apply to a TIFF"):
        track(frames, ground_truth[0], channel=0)


@pytest.mark.xdist_group("fast")
def test_default_tracker_follows_two_targets(scene):
    frames, ground_truth = scene
    *_, last = deeptrackjax.track(frames, [ground_truth[0], Mark(ground_truth[4], frame=4)])
    assert not any(estimate.lost for estimate in last)
    assert boxes.overlap(np.array([estimate.box for estimate in last]), ground_truth[-1]).min() > 0.7
