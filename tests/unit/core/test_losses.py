import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from deeptrackjax.core import losses

SCORE = jnp.array([0.0, math.log(3), math.log(3)])  # s1 is 1/2, 3/4 and 3/4.
OVERLAP = jnp.array([1.0, 0.8, 0.0])


def test_plain_loss_is_distance_to_label():
    expected = [
        math.dist((0.5, 0.5), (1, 0)),
        math.dist((0.75, 0.25), (1, 0)),
        math.dist((0.75, 0.25), (0, 1)),
    ]
    np.testing.assert_allclose(losses.plain(SCORE, OVERLAP), expected, rtol=1e-6)


def test_structural_loss_matches_equations_2_and_4():
    np.testing.assert_allclose(
        losses.importance(jnp.array([0, 0.5, 0.8, 1])), [0.24492, 0, 0.14889, 0.24492], atol=1e-5
    )
    np.testing.assert_allclose(losses.structural(SCORE, OVERLAP), [0.17318, 0.05264, 0.25978], atol=1e-5)


def test_truncated_loss_drops_only_small_errors():
    np.testing.assert_allclose(losses.truncated(jnp.array([5.0, 0]), jnp.ones(2)), [0, 0.17318], atol=1e-5)


def test_squared_loss_balances_classes():
    np.testing.assert_allclose(
        losses.balanced_squared(SCORE, jnp.array([1, 0.5, 0])), [0.25, 0.28125, 0.28125], 1e-6
    )


def test_overlap_regression_optimum_increases_with_iou():
    scores = jnp.linspace(-3, 5, 81)
    best = [
        scores[losses.overlap_regression(scores, jnp.full(81, iou)).argmin()] for iou in (0.1, 0.7, 0.85, 1.0)
    ]
    assert best[0] < best[1] < best[2] < best[3]


@pytest.mark.parametrize("loss", losses.BUILT_IN_LOSSES.values())
def test_gradient_is_finite_at_zero_error(loss):
    assert np.isfinite(
        jax.grad(lambda s: loss(s, jnp.array([1.0, 0, 0.5])).sum())(jnp.array([200.0, -200, 0]))
    ).all()


def test_focal_loss_matches_optax_and_is_finite_for_small_gamma():
    expected = optax.sigmoid_focal_loss(SCORE, OVERLAP > 0.7, alpha=0.4, gamma=3)
    np.testing.assert_allclose(losses.focal(SCORE, OVERLAP, alpha=0.4, gamma=3), expected, rtol=1e-5)
    gradient = jax.grad(lambda z: losses.focal(z, jnp.ones(1), gamma=0.5).sum())(jnp.array([200.0]))
    assert np.isfinite(gradient).all()


def test_soft_focal_loss_matches_its_formula():
    label, probability = np.array([1, 0.36, 0]), np.array([0.5, 0.75, 0.75])
    divergence = special.rel_entr(label, probability) + special.rel_entr(1 - label, 1 - probability)
    values = losses.soft_focal(SCORE, OVERLAP, threshold=0.5, power=2, gamma=1, boost=3)
    np.testing.assert_allclose(values, (1 + 3 * label) * abs(probability - label) * divergence, rtol=1e-3)


def test_ranking_margin_is_proportional_to_iou_difference():
    overlap = jnp.array([1, 1, 0.5, 0])
    np.testing.assert_allclose(losses.ranking(jnp.array([4.0, 4, 0, -4]), overlap), 0)
    score = jnp.array([0.0, 2, 1, -9])
    for offset in 0, 7:
        np.testing.assert_allclose(losses.ranking(score + offset, overlap, margin=4, anchor=0), [0, 1, 2, 0])
    np.testing.assert_allclose(losses.ranking(score, overlap, margin=4, anchor=1), [3, 4, 5, 3])


@pytest.mark.parametrize("name", losses.BUILT_IN_LOSSES)
def test_each_loss_argument_affects_result(name):
    loss, score, overlap = losses.BUILT_IN_LOSSES[name], jnp.linspace(5, -2, 50), jnp.linspace(1, 0, 50)
    assert loss.__kwdefaults__
    for constant, value in loss.__kwdefaults__.items():
        assert not np.allclose(loss(score, overlap, **{constant: value / 2}), loss(score, overlap))
