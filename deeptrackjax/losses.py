"""The sparsity-penalized loss of DLT's autoencoder, and the losses of online training.

An online loss returns one value per candidate box. It takes `score`, the model's output z before any sigmoid
σ, and `overlap`, the IoU Θ of the candidate with the target.
"""

from deeptrackjax.core.autoencoder_losses import (
    sparsity_cross_entropy,
    sparsity_penalized_loss,
    squared_error,
    weight_penalty,
)
from deeptrackjax.core.losses import (
    balanced_squared,
    focal,
    importance,
    overlap_regression,
    overlap_target,
    plain,
    ranking,
    soft_focal,
    structural,
    truncated,
)

__all__ = [
    "sparsity_penalized_loss",
    "squared_error",
    "weight_penalty",
    "sparsity_cross_entropy",
    "plain",
    "importance",
    "structural",
    "truncated",
    "overlap_target",
    "overlap_regression",
    "balanced_squared",
    "focal",
    "ranking",
    "soft_focal",
]
