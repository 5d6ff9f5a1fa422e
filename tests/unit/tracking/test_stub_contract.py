import jax
import pytest

from deeptrackjax.evaluation import contract
from tests.helpers import STUB_TRACKER

pytestmark = pytest.mark.xdist_group("stub")


@pytest.mark.parametrize("check", contract.CHECKS)
def test_example_tracker_passes_check(make_small_tracker, check):
    check(make_small_tracker(STUB_TRACKER))


def test_checks_detect_broken_tracker(make_small_tracker):
    tracker = make_small_tracker(STUB_TRACKER)
    with pytest.raises(AssertionError, match="overlap|IoU"):
        contract.a_correction_moves_the_box(tracker._replace(correct=lambda state, *_: state))
    recompiling = tracker._replace(step=lambda *arguments: jax.jit(lambda x: x)(tracker.step(*arguments)))
    with pytest.raises(AssertionError, match="compile"):
        contract.compiles_once_for_all_frames_and_resolutions(recompiling)
