"""Coordinate-descent SGD over cues (DeepTrack's Algorithm 1), for any loss function and Optax optimizer.

Call these functions inside `jax.jit`. Otherwise each call compiles its loop again.
"""

from deeptrackjax.core.optim import CachedLoss, State, init_state, run_coordinate_descent, run_sgd

__all__ = ["run_coordinate_descent", "run_sgd", "init_state", "State", "CachedLoss"]
