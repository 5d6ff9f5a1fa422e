"""Poses and their image patches.

A pose is a particle's six affine parameters: center x and y, width, rotation, aspect ratio
(height / width) and skew.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from deeptrackjax.core import boxes, cues, inputs, patches, views
from deeptrackjax.core.boxes import Box, Boxes
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import FrameLike
from deeptrackjax.core.views import View

Pose = Float[Array, "6"]
Poses = Float[Array, "*n 6"]
Patches = Float[Array, "n size size *rgb"]


def convert_to_pose(box: Box) -> Pose:
    """Returns the pose of `box`, which is x, y, width and height, with no rotation or skew."""
    box = jnp.asarray(box, jnp.float32)
    x, y = boxes.centre(box)
    return jnp.stack([x, y, box[2], 0, box[3] / box[2], 0])


def convert_to_box(pose: Poses) -> Boxes:
    """Returns the axis-aligned box with the center, width and height of each pose."""
    return boxes.from_centre(pose[..., :2], jnp.stack([pose[..., 2], pose[..., 2] * pose[..., 4]], axis=-1))


def clip_poses(poses: Poses, initial_size: Array, frame_size: Array) -> Poses:
    """Clips the centers of `poses` to `frame_size`, and their sizes to a range around `initial_size`."""
    box = boxes.bounded(convert_to_box(poses), initial_size, frame_size)
    return jnp.column_stack([boxes.centre(box), box[:, 2], poses[:, 3], box[:, 3] / box[:, 2], poses[:, 5]])


def translate_pose(pose: Pose, offsets: Float[Array, "n 2"]) -> Poses:
    """Returns a copy of `pose` for each of `offsets`, which are in units of its width and height."""
    return jnp.tile(pose, (len(offsets), 1)).at[:, :2].add(offsets * boxes.size(convert_to_box(pose)))


def compute_axes(pose: Pose) -> Float[Array, "2 2"]:
    """Returns the linear part of the affine map: its columns are the patch's edges in the frame."""
    _, _, width, rotation, aspect, skew = pose
    cos, sin = jnp.cos(rotation), jnp.sin(rotation)
    return width * jnp.array([[cos, aspect * (cos * skew - sin)], [sin, aspect * (sin * skew + cos)]])


def extract_patches(
    image: FrameLike | View,
    poses: Poses,
    *,
    patch_size: int = 32,
    context: float | Array = 1,
    color: bool = False,
) -> Patches:
    """Warps the region of each pose to a square patch, by `vmap`. Outside the image, its edge pixels repeat.

    Args:
        image: A uint8 frame, whose values are divided by 255; a float `[H, W]` or `[H, W, 3]` image, such as
            a cue; or the `View` that a tracker's `Algorithm` receives.
        poses: `[n, 6]`, in frame coordinates.
        patch_size: The width and height of a patch, in pixels.
        context: The size of a patch's region relative to its pose.
        color: Whether patches are `[size, size, 3]` RGB instead of `[size, size]` grayscale.
    """
    poses = jnp.asarray(poses)
    if poses.shape[1:] != (6,):
        raise InputError(f"poses must have shape [n, 6], not {list(poses.shape)}; see convert_to_pose")
    centers, strides = poses[:, :2], jnp.ones(2)
    if isinstance(image, View):
        planes = cues.planes(image.pixels) if color else cues.grey(image.pixels)[None]
        centers, strides = views.to_view(image, centers), image.window[1]
    else:
        planes = _convert_to_planes(image, color)

    def warp_patch(center: Array, pose: Pose) -> Array:
        return patches.warp(planes, center, context * compute_axes(pose) / strides[:, None], patch_size)

    warped = jax.vmap(warp_patch)(centers, poses)
    return jnp.moveaxis(warped, 1, -1) if color else warped[:, 0]


def _convert_to_planes(image: FrameLike, color: bool) -> Float[Array, "channels h w"]:
    if jnp.issubdtype(getattr(image, "dtype", jnp.uint8), jnp.floating):
        pixels = jnp.atleast_3d(jnp.asarray(image, jnp.float32))
        if jnp.ndim(image) not in (2, 3) or pixels.shape[2] not in (1, 3):  # type: ignore[arg-type]
            raise InputError(f"image must have shape [H, W, 3] or [H, W], not {list(jnp.shape(image))}")  # type: ignore[arg-type]
    else:
        pixels = inputs.copy_to_device(inputs.validate_frame(image)) / jnp.float32(255)
    planes = jnp.moveaxis(pixels, -1, 0)
    if color or len(planes) == 1:
        return jnp.broadcast_to(planes, (3 if color else 1, *planes.shape[1:]))
    return sum(plane * weight for plane, weight in zip(planes, cues.REC_601, strict=True))[None]  # type: ignore[index]
