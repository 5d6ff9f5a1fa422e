"""Random articulated objects: jointed ellipses and rectangles, textured with crops of real frames.

A dataset has few distinct targets. Synthetic objects have exact boxes and unlimited appearances, so the
head learns to match its templates instead of memorizing the training targets.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from deeptrackjax.pretraining.box_head.crop_dataset import CropDataset, Plane, RGBImage

PART_COUNT = 8
MAX_STREAM_LENGTH = 1024


class RandomStream:
    """Serves many small random draws as consecutive slices of one array.

    Splitting a key for each draw would take minutes to compile. The values depend on the order of the calls.
    Like NumPy's samplers, the methods are named after their distributions. They take the result's shape last.
    """

    def __init__(self, key: Array) -> None:
        uniform = jax.random.uniform(key, (MAX_STREAM_LENGTH,), minval=1e-6, maxval=1 - 1e-6)
        self._uniform, self._normal = jax.lax.optimization_barrier(
            (uniform, jax.scipy.special.ndtri(uniform))
        )
        self._offset = 0

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        """Samples uniformly between `low` and `high`."""
        return low + (high - low) * self._take_next(self._uniform, shape)

    def log_uniform(self, low: float, high: float, *shape: int) -> Array:
        """Samples values between `low` and `high` whose logarithms are uniform."""
        return jnp.exp(self.uniform(math.log(low), math.log(high), *shape))

    def normal(self, std: Array | float, *shape: int) -> Array:
        """Samples a normal distribution with mean 0 and standard deviation `std`."""
        return std * self._take_next(self._normal, shape)

    def bernoulli(self, probability: Array | np.ndarray | float, *shape: int) -> Array:
        """Samples booleans that are true with `probability`."""
        return self._take_next(self._uniform, shape) < probability

    def randint(self, low: Array | int, high: Array | int) -> Array:
        """Samples one integer in [`low`, `high`)."""
        return low + (self._take_next(self._uniform, ()) * (high - low)).astype(jnp.int32)

    def _take_next(self, values: Array, shape: tuple[int, ...]) -> Array:
        start, self._offset = self._offset, self._offset + math.prod(shape)
        return values[start : self._offset].reshape(shape)


class SyntheticObject(NamedTuple):
    """An object whose part 0 is the body and whose other parts are limbs. Later parts cover earlier ones."""

    centers: Float[Array, "parts 2"]
    radii: Float[Array, "parts 2"]
    angles: Float[Array, " parts"]
    is_rectangle: Bool[Array, " parts"]
    is_visible: Bool[Array, " parts"]
    texture_index: Int[Array, ""]  # The crop of the dataset that provides the textures.
    texture_origins: Float[Array, "parts 2"]  # In that crop's pixel coordinates.
    texture_scale: Float[Array, ""]  # Texture pixels per unit of length.
    tints: Float[Array, "parts 3"]
    tint_weights: Float[Array, " parts"]  # 0 shows only the texture, and 1 only the tint.


def sample_object(rng: RandomStream, dataset: CropDataset, texture_index: Array) -> SyntheticObject:
    """Samples an object whose textures come from around the box of crop `texture_index` of `dataset`."""
    body_radii = jnp.stack([1, rng.log_uniform(0.3, 1)]) / 2
    lengths = rng.log_uniform(0.12, 0.45, PART_COUNT, 1)
    radii = lengths * jnp.c_[np.ones(PART_COUNT), rng.log_uniform(0.15, 1, PART_COUNT)]
    joint_angles = rng.uniform(0, 2 * np.pi, PART_COUNT)
    angles = joint_angles + rng.normal(0.5, PART_COUNT)
    # Each limb starts inside the body and points outward.
    joints = body_radii * _to_unit_vectors(joint_angles) * rng.uniform(0.3, 0.95, PART_COUNT, 1)
    centers = joints + _to_unit_vectors(angles) * radii[:, :1] * rng.uniform(0, 0.9, PART_COUNT, 1)
    box = dataset.boxes[texture_index]
    tints = jnp.clip(rng.uniform(0, 1, PART_COUNT, 1) + rng.normal(rng.uniform(0, 0.3), PART_COUNT, 3), 0, 1)
    tint_weights = jnp.where(rng.bernoulli(0.15), 1, rng.uniform(0, 0.9, PART_COUNT) * rng.bernoulli(0.45))
    upright = SyntheticObject(
        centers=centers.at[0].set(0),
        radii=radii.at[0].set(body_radii),
        angles=angles.at[0].set(0),
        is_rectangle=rng.bernoulli(jnp.where(rng.bernoulli(0.25), 0.7, 0.1), PART_COUNT),
        is_visible=jnp.arange(PART_COUNT) <= rng.uniform(-0.3, PART_COUNT + 3).clip(0),
        texture_index=texture_index,
        texture_origins=box[:2] + box[2:] * (0.5 + rng.normal(rng.uniform(0, 0.4), PART_COUNT, 2)),
        texture_scale=box[2:].min() * rng.log_uniform(0.4, 1.5),
        tints=jnp.where(rng.bernoulli(0.5, PART_COUNT, 1), tints[0], tints),
        tint_weights=tint_weights,
    )
    return _rotate_object(upright, jnp.where(rng.bernoulli(0.5), rng.normal(0.15), rng.uniform(0, 2 * np.pi)))


def deform_object(rng: RandomStream, original: SyntheticObject, strength: Array) -> SyntheticObject:
    """Returns `original` as it might appear in another frame: rotated, with moved limbs and new shading.

    `strength` scales every change. 0 changes nothing, and 1 is a large deformation.
    """
    limb_strengths = (np.arange(PART_COUNT) > 0) * strength
    angles = original.angles + rng.normal(0.7, PART_COUNT) * limb_strengths
    offsets = (_to_unit_vectors(angles) - _to_unit_vectors(original.angles)) * original.radii[:, :1] / 2
    deformed = original._replace(
        centers=original.centers + offsets + rng.normal(0.08, PART_COUNT, 2) * limb_strengths[:, None],
        radii=original.radii * jnp.exp(rng.normal(0.22, PART_COUNT, 2) * strength),
        angles=angles,
        is_visible=original.is_visible & ~rng.bernoulli(0.15 * limb_strengths, PART_COUNT),
        # Shifted textures and changed shading imitate an out-of-plane rotation.
        texture_origins=original.texture_origins
        + (rng.normal(0.18, 2) + rng.normal(0.06, PART_COUNT, 2)) * original.texture_scale * strength,
        tints=original.tints + rng.normal(0.06, PART_COUNT, 1) * strength,
    )
    return _rotate_object(deformed, rng.normal(jnp.where(rng.bernoulli(0.25), 1.5, 0.25)) * strength)


def rasterize_object(
    synthetic: SyntheticObject, dataset: CropDataset, points: Float[Array, "2 size size"]
) -> tuple[RGBImage, Plane]:
    """Returns the colors and the opacity of an object.

    Args:
        synthetic: The object.
        dataset: The source of its textures.
        points: The x and y of each pixel, in coordinates in which the object's box spans -0.5 to 0.5.
    """
    directions, is_visible = _to_unit_vectors(synthetic.angles), synthetic.is_visible
    cos, sin = jnp.abs(directions).T
    projections = jnp.stack([synthetic.radii * jnp.c_[cos, sin], synthetic.radii * jnp.c_[sin, cos]], axis=1)
    extents = jnp.where(
        synthetic.is_rectangle[:, None], projections.sum(axis=-1), jnp.linalg.norm(projections, axis=-1)
    )
    low = (synthetic.centers - extents).min(axis=0, where=is_visible[:, None], initial=np.inf)
    high = (synthetic.centers + extents).max(axis=0, where=is_visible[:, None], initial=-np.inf)
    x, y = ((low[axis] + high[axis]) / 2 + points[axis] * (high[axis] - low[axis]) for axis in range(2))
    edge_width = (high - low).mean() / 40  # About one pixel, for antialiasing.

    def add_part(part: Array, packed: Plane) -> Plane:
        (cos, sin), radii = directions[part], synthetic.radii[part]
        dx, dy = x - synthetic.centers[part, 0], y - synthetic.centers[part, 1]
        u, v = jnp.abs(cos * dx + sin * dy) / radii[0], jnp.abs(cos * dy - sin * dx) / radii[1]
        distance = jnp.where(synthetic.is_rectangle[part], jnp.maximum(u, v), jnp.sqrt(u**2 + v**2))
        coverage = jnp.clip((1 - distance) * radii.min() / edge_width + 0.5, 0, 1) * is_visible[part]
        # The part's index is packed below the opacity, so that one maximum gives both.
        return jnp.maximum(packed, jnp.round(255 * coverage) * PART_COUNT + part)

    packed = jax.lax.fori_loop(0, PART_COUNT, add_part, jnp.zeros_like(x))
    opacity = jnp.floor(packed / PART_COUNT)
    top_part = packed - opacity * PART_COUNT

    def select_top_part(values: Float[Array, "parts *rest"]) -> Float[Array, "*rest size size"]:
        return jnp.asarray(
            sum((top_part == part) * values[part][..., None, None] for part in range(PART_COUNT))
        )

    # A texture rotates with the body, and translates with its own part.
    cos, sin = directions[0] * synthetic.texture_scale
    body_centers = _rotate_points(synthetic.centers, -synthetic.angles[0])
    offsets = synthetic.texture_origins - body_centers * synthetic.texture_scale
    texture = dataset.sample_colors(
        synthetic.texture_index,
        select_top_part(offsets[:, 0]) + cos * x + sin * y,
        select_top_part(offsets[:, 1]) + cos * y - sin * x,
    )
    colors = texture * select_top_part(1 - synthetic.tint_weights)
    return colors + select_top_part(synthetic.tints * synthetic.tint_weights[:, None]), opacity / 255


def _rotate_object(synthetic: SyntheticObject, angle: Array) -> SyntheticObject:
    return synthetic._replace(
        centers=_rotate_points(synthetic.centers, angle), angles=synthetic.angles + angle
    )


def _rotate_points(points: Array, angle: Array) -> Array:
    return points[..., :1] * _to_unit_vectors(angle) + points[..., 1:] * _to_unit_vectors(angle + np.pi / 2)


def _to_unit_vectors(angles: Array) -> Array:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
