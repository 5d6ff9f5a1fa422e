"""Trains DeepTrack with a loss of your own. The same function trains any other tracker.

    python examples/own_loss.py
    deeptrackjax demo --tracker=deeptrack --loss=examples/own_loss.py:soft_cross_entropy

docs/losses.md has the rules.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import deeptrackjax


def soft_cross_entropy(score: Array, overlap: Array) -> Array:
    """Cross entropy to a label that rises from 0 at an IoU of 0.5 to 1 on the target."""
    label = jnp.clip(2 * overlap - 1, 0, 1)
    return (1 + 4 * label) * optax.sigmoid_binary_cross_entropy(score, label)


def main() -> None:
    # A camera pans over a random mosaic, which moves 3 pixels to the left in each frame.
    mosaic = np.random.default_rng(0).integers(256, size=(15, 25), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    frames = [mosaic[:, 3 * t : 3 * t + 160] for t in range(10)]
    boxes = np.array([[80 - 3 * t, 40, 40, 40] for t in range(10)])

    tracker = deeptrackjax.make_tracker("deeptrack", loss=soft_cross_entropy)
    state = tracker.init(jax.random.key(0), frames[0], boxes[0])
    for frame in frames[1:]:
        state, estimate = tracker.step(state, frame)
    print(f"pixels off in the last frame: {np.abs(estimate.box - boxes[-1]).max():.1f}")


if __name__ == "__main__":
    main()
