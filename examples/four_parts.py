"""Builds a small tracker from the four parts, and measures whether --loss improves it: docs/four-parts.md."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from jax import Array

import deeptrackjax as dt
from deeptrackjax import autoencoder, losses, optim, particles
from deeptrackjax.core import boxes

PATCH, ADAM = {"patch_size": 16, "color": True}, optax.adam(0.01)


def sample_poses(key: Array, box: Array, count: int) -> Array:
    sigmas = box[2] * jnp.array([0.35, 0.35, 0.02, 0, 0, 0])  # Of x, y and the width.
    return particles.propagate(key, particles.create(particles.convert_to_pose(box), count), sigmas).states


def split_cues(patches: Array) -> Array:  # Red, green and blue: from [n, 16, 16, 3] to [n, 3, 256].
    return (patches - patches.mean((1, 2, 3), keepdims=True) + 0.5).reshape(-1, 256, 3).mT


def compute_scores(layers: list, head: tuple, patches: Array) -> Array:  # `head` is (cue weights, bias).
    return jnp.einsum("ncu,cu->n", autoencoder.encode(layers, split_cues(patches)), head[0]) + head[1]


@jax.jit
def train_autoencoder(key: Array, patches: Array) -> list:
    def compute_loss(params: tuple, x: Array) -> Array:
        return autoencoder.denoising_loss(params[0], key, x, penalty=losses.sparsity_cross_entropy)

    params, x = (autoencoder.init(key, 256, [64]), None), split_cues(patches).reshape(-1, 256)
    return optim.run_sgd(key, compute_loss, params, x, optimizer=ADAM, max_steps=50)[0][0]


def build_parts(config: dt.Settings, loss: Callable, weights: None) -> dt.Parts:
    @jax.jit(static_argnames="steps")  # Traced once, for all of the checks that a tracker must pass.
    def train_model(key: Array, view: dt.View, box: Array, *networks: object, steps: int = 150) -> tuple:
        def compute_loss(head: tuple, _: None) -> Array:
            return loss(compute_scores(layers, head, patches), overlap).mean()

        poses = sample_poses(key, box, 100).at[:10].set(particles.convert_to_pose(box))
        patches = particles.extract_patches(view, poses, **PATCH)
        overlap = boxes.overlap(particles.convert_to_box(poses), box)
        layers, head = networks or (train_autoencoder(key, patches), (jnp.zeros((3, 64)), jnp.zeros(())))
        head, *_ = optim.run_coordinate_descent(key, compute_loss, head, optimizer=ADAM, max_steps=steps)
        return key, box, layers, head

    @jax.jit
    def advance(model: tuple, view: dt.View) -> tuple:
        (key, motion_key), box, layers, head = jax.random.split(model[0]), *model[1:]
        poses = sample_poses(motion_key, box, 300)
        scores = particles.score_particles(lambda x: compute_scores(layers, head, x), view, poses, **PATCH)
        box = particles.convert_to_box(jax.nn.softmax(particles.compute_log_likelihoods(scores)) @ poses)
        estimate = dt.Estimate(box, confidence=jax.nn.sigmoid(scores.max()), lost=False, trained=True)
        return train_model(key, view, box, layers, head, steps=3), estimate

    algorithm = dt.Algorithm(
        view_side=128,
        surroundings=lambda box: boxes.scaled(box, 3),
        region=lambda model: boxes.scaled(model[1], 3),
        start=lambda weights, key, view, box: train_model(key, view, box),
        advance=advance,
        correct=lambda model, view, box: train_model(model[0], view, box, *model[2:]),
        loss_sizes=(100,),
    )
    return dt.Parts(algorithm)


tracker = dt.TrackerSpec("small", dt.Settings(), build_parts, loss=losses.structural)


def main(_: list[str]) -> None:
    print(dt.compare(tracker=tracker, loss=[losses.structural, flags.FLAGS.loss], scenes=12, frames=20))


if __name__ == "__main__":  # The flag is defined only here, so that --tracker can load this file.
    flags.DEFINE_string("loss", "overlap", "The loss to try: a built-in name or module:function.")
    app.run(main)
