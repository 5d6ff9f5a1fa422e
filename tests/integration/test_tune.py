"""`tune` with real tracking, by the stub tracker."""

import dataclasses

import pytest

import deeptrackjax
from deeptrackjax.evaluation.scenes import write_scenes
from tests.helpers import STUB_TRACKER

OPTIONS = {"clips": 1, "frames": 12, "trials": 3}


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    write_scenes(root := tmp_path_factory.mktemp("scenes"), 10, OPTIONS["frames"])
    return root


def test_a_badly_set_value_is_recovered_with_one_compilation(scene_directory, count_compiles):
    """With `lost_below` at 1 the target is always lost, so its box never moves."""
    options = {"tracker": STUB_TRACKER, "lost_below": 1, **OPTIONS}
    result = deeptrackjax.tune(scene_directory, space={"lost_below": (0, 1)}, **options)
    assert result["best"]["lost_below"] < 0.9 and result["low"] > 0
    with count_compiles() as names:
        result = deeptrackjax.tune(
            scene_directory, space={"rate": (0, 1)}, **options
        )  # A lost target does not train.
    assert not names and result["low"] <= 0 <= result["high"] and "had no effect" in str(result)


def test_workers_take_a_closure(scene_directory):
    stub = deeptrackjax.find_spec(STUB_TRACKER)
    spec = dataclasses.replace(stub, build=lambda *arguments: stub.build(*arguments))
    options = {"tracker": spec, "space": {"lost_below": [1, 0.3]}, "lost_below": 1, **OPTIONS}
    result = deeptrackjax.tune(scene_directory, workers=2, **options)
    assert result["best"] == {"lost_below": 0.3} and result["low"] > 0
