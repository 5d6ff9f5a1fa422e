"""DLT's particle filter (sections 2 and 3.2), for any function that scores image patches.

A pose is six affine parameters: center x and y, width, rotation, aspect ratio (height / width) and skew.
One frame is `propagate`, `score_particles`, `compute_log_likelihoods`, `reweigh` and `resample`.
"""

from deeptrackjax.core.particles import (
    Particles,
    compute_log_likelihoods,
    create,
    propagate,
    resample,
    reweigh,
    score_particles,
    weight_sum,
)
from deeptrackjax.core.poses import convert_to_box, convert_to_pose, extract_patches

__all__ = [
    "score_particles",
    "extract_patches",
    "convert_to_pose",
    "convert_to_box",
    "Particles",
    "create",
    "propagate",
    "compute_log_likelihoods",
    "reweigh",
    "weight_sum",
    "resample",
]
