"""Losses for online training. Each returns one value per candidate box, and the trainer takes their mean.

    score: z, the model's output for each candidate, before any sigmoid σ.
    overlap: Θ, the IoU of each candidate with the target.

DeepTrack (Li, Li and Porikli, BMVC 2014) has two outputs, s = (σ(z), σ(-z)), where z is the difference of two
linear units. So its equations can be written in z too. DLT is Wang and Yeung, NIPS 2013.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Values = Float[Array, " n"]
Loss = Callable[..., Values]  # loss(score, overlap), and by keyword any `candidates.LOSS_KWARGS`.

POSITIVE_OVERLAP = 0.5  # DeepTrack's section 2.3.
DLT_POSITIVE_OVERLAP = 0.7  # DLT's negatives, a quarter of the size away, overlap by up to 0.6.
SCORE_RANGE = 4.0  # Confident scores are near ± this, where the sigmoid is 0.02 and 0.98.


def plain(score: Values, overlap: Values, *, threshold: float = POSITIVE_OVERLAP) -> Values:
    """DeepTrack's Eq. 1: ‖s - l‖₂, with the label l = (1, 0) where Θ > `threshold` and (0, 1) elsewhere.

    The two components of s - l are equal in size, so this is √2 σ(-z) for a positive and √2 σ(z) otherwise.
    """
    return 2**0.5 * jax.nn.sigmoid(jnp.where(overlap > threshold, -score, score))


def importance(overlap: Values, threshold: float = POSITIVE_OVERLAP) -> Values:
    """DeepTrack's Eq. 4: Δ = |2 σ(Θ - threshold) - 1|, which is 0 where the label is most ambiguous."""
    return jnp.abs(2 * jax.nn.sigmoid(overlap - threshold) - 1)


def structural(score: Values, overlap: Values, *, threshold: float = POSITIVE_OVERLAP) -> Values:
    """DeepTrack's Eq. 2: Δ · ‖s - l‖₂, which is `plain` weighted by `importance`."""
    return importance(overlap, threshold) * plain(score, overlap, threshold=threshold)


def truncated(
    score: Values, overlap: Values, *, threshold: float = POSITIVE_OVERLAP, truncation: float = 0.03
) -> Values:
    """`structural` where ‖s - l‖₂ > `truncation`, and 0 for the candidates that are already nearly right."""
    exceeds_truncation = plain(score, overlap, threshold=threshold) > truncation
    return jnp.where(exceeds_truncation, structural(score, overlap, threshold=threshold), 0)


def overlap_target(overlap: Values) -> Values:
    """The soft label clip((Θ - 0.3) / 0.7, 0, 1)², which is 1 on the target and 0 for boxes that miss it."""
    return jnp.clip((overlap - 0.3) / 0.7, 0, 1) ** 2


def overlap_regression(score: Values, overlap: Values, *, threshold: float = 0.35) -> Values:
    """(σ(z) - y)², for the soft label y = clip((Θ - threshold) / (1 - threshold), 0, 1)."""
    return (jax.nn.sigmoid(score) - jnp.clip((overlap - threshold) / (1 - threshold), 0, 1)) ** 2


def balanced_squared(score: Values, overlap: Values, *, threshold: float = DLT_POSITIVE_OVERLAP) -> Values:
    """DLT's online loss: w (σ(z) - y)² / 2, with y = 1 where Θ > `threshold` and 0 elsewhere.

    w is 1 for a negative. For a positive it is the ratio of negatives to positives, which balances both.
    """
    positive = overlap > threshold
    ratio = jnp.maximum(jnp.sum(~positive), 1) / jnp.maximum(jnp.sum(positive), 1)
    return jnp.where(positive, ratio, 1) * (jax.nn.sigmoid(score) - positive) ** 2 / 2


def focal(
    score: Values,
    overlap: Values,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    threshold: float = DLT_POSITIVE_OVERLAP,
) -> Values:
    """The focal loss: -a (1 - p)^γ log p, where p is the probability that σ(z) gives to the right label.

    See Lin and others, "Focal Loss for Dense Object Detection", ICCV 2017.

    Args:
        score: z for each candidate.
        overlap: Θ for each candidate.
        gamma: γ. The larger it is, the less the easy candidates count; 0 gives cross entropy.
        alpha: The weight a of a positive. That of a negative is 1 - alpha.
        threshold: The overlap above which a candidate is a positive.
    """
    positive = overlap > threshold
    margin = jnp.where(positive, score, -score)
    # As an exponential, since the power's gradient is infinite at p = 1 for γ under 1.
    modulation = jnp.exp(gamma * jax.nn.log_sigmoid(-margin))
    return jnp.where(positive, alpha, 1 - alpha) * modulation * jax.nn.softplus(-margin)


def soft_focal(
    score: Values,
    overlap: Values,
    *,
    threshold: float = 0.24,
    power: float = 1.9,
    gamma: float = 0.69,
    boost: float = 2.6,
) -> Values:
    """(1 + boost y) |σ(z) - y|^γ KL(y ‖ σ(z)), for y = clip((Θ - threshold) / (1 - threshold), 0, 1)^power.

    Unlike `structural`, it ranks a box on the target above one that is merely near it, and its gradient does
    not vanish on a confidently wrong score. KL is the cross entropy minus its minimum, so ε can be reached.

    Args:
        score: z for each candidate.
        overlap: Θ for each candidate.
        threshold: The overlap up to which the label y is 0.
        power: The larger it is, the narrower the label's peak on the target.
        gamma: γ, as in `focal`.
        boost: The extra weight of a box on the target.
    """
    # The clipping keeps the derivatives of the logarithms and powers finite.
    label = jnp.clip(jnp.clip((overlap - threshold) / (1 - threshold), 1e-6, 1) ** power, 1e-6, 1 - 1e-6)
    positive_term = label * (jnp.log(label) - jax.nn.log_sigmoid(score))
    negative_term = (1 - label) * (jnp.log1p(-label) - jax.nn.log_sigmoid(-score))
    modulation = ((jax.nn.sigmoid(score) - label) ** 2 + 1e-6) ** (gamma / 2)
    return (1 + boost * label) * modulation * (positive_term + negative_term)


def ranking(
    score: Values, overlap: Values, *, margin: float = 2 * SCORE_RANGE, anchor: float = 0.1
) -> Values:
    """A ranking hinge: max(0, margin (Θ* - Θ) - (z* - z)) + anchor |z* - 4|.

    Θ* is the highest overlap, and z* the mean score of the candidates that have it. The first term holds the
    constraints of Hare, Saffari and Torr, "Struck: Structured Output Tracking with Kernels", ICCV 2011.

    Args:
        score: z for each candidate.
        overlap: Θ for each candidate.
        margin: How far the best box must outscore another, per unit of overlap between them.
        anchor: The weight that holds z* at 4. Ranking leaves the offset free, but confidence depends on it.
    """
    best = score.mean(where=overlap > overlap.max() - 1e-4)  # Equal, up to rounding.
    hinge = jax.nn.relu(margin * (overlap.max() - overlap) - (best - score))
    return hinge + anchor * jnp.abs(best - SCORE_RANGE)


BUILT_IN_LOSSES: dict[str, Loss] = {
    "plain": plain,
    "structural": structural,
    "truncated": truncated,
    "overlap": overlap_regression,
    "squared": balanced_squared,
    "focal": focal,
    "ranking": ranking,
    "soft_focal": soft_focal,
}
