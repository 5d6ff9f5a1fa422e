"""The box head's training data: crops around the targets and the backgrounds of a dataset's frames."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from deeptrackjax.core import inputs, patches, views
from deeptrackjax.core.errors import InputError
from deeptrackjax.io.datasets import Sequence

CROP_SIZE = 256
MIN_CONTEXT_FACTOR = 4.5  # A crop covers at least this multiple of its box's width and height.
MAX_FRAMES = 10_000  # Each takes half a megabyte.

Plane = Float[Array, "size size"]
RGBImage = Float[Array, "3 size size"]


class CropDataset(NamedTuple):
    """Two crops per frame i: crop 2 i is around the target, and crop 2 i + 1 is around a background box."""

    pixels: UInt32[Array, "crops size size"]  # Packed RGB.
    boxes: Float[Array, "crops 4"]  # In the crop's pixel coordinates.
    sequence_ranges: Int[Array, "frames 2"]  # The half-open range of frames that share a frame's sequence.

    def sample_colors(self, crop_index: Array, x: Plane, y: Plane) -> RGBImage:
        """Samples crop `crop_index` bilinearly at the pixel coordinates `x`, `y`, with reflection padding."""
        period = 2 * (CROP_SIZE - 1.01)
        x, y = (jnp.abs(value - 0.5 - period * jnp.round((value - 0.5) / period)) for value in (x, y))
        return patches.bilinear(self.pixels.reshape(-1), CROP_SIZE, x, y, crop_index * CROP_SIZE**2)


def build_crop_dataset(sequences: list[Sequence], max_sequence_frames: int, seed: int) -> CropDataset:
    """Extracts crops from evenly spaced frames in which the target is visible.

    Args:
        sequences: The annotated sequences.
        max_sequence_frames: The maximum number of frames per sequence. It is reduced until the total is
            at most MAX_FRAMES.
        seed: The seed of the background boxes.
    """
    if len(sequences) > MAX_FRAMES:
        raise InputError(f"{len(sequences)} sequences exceed the limit of {MAX_FRAMES}")
    visible_frames = [np.flatnonzero(sequence.is_visible) for sequence in sequences]
    visible_counts = np.array([len(numbers) for numbers in visible_frames])
    if not visible_counts.any():
        raise InputError("the ground truth has no frame in which a target is visible")
    while (frame_counts := np.minimum(visible_counts, max_sequence_frames)).sum() > MAX_FRAMES:
        max_sequence_frames = int(max_sequence_frames * 0.95)
    stops = frame_counts.cumsum()
    starts = stops - frame_counts
    pixels = np.zeros((2 * stops[-1], CROP_SIZE, CROP_SIZE), np.uint32)
    boxes = np.zeros((2 * stops[-1], 4), np.float32)

    def extract_sequence(index: int) -> None:
        sequence, rng = sequences[index], np.random.default_rng([seed, index])
        positions = np.linspace(0, visible_counts[index] - 1, frame_counts[index]).astype(int)
        selected_frames, crop_index = visible_frames[index][positions], 2 * starts[index]
        for number, frame in zip(range(len(sequence.ground_truth)), sequence.read_frames(), strict=False):
            if number not in selected_frames:
                continue
            image, target_box = inputs.validate_frame(frame), sequence.ground_truth[number] - sequence.origin
            for box in target_box, _sample_background_box(rng, target_box, frame.shape):
                pixels[crop_index], boxes[crop_index] = _extract_crop(image, box)
                crop_index += 1

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(extract_sequence, np.flatnonzero(frame_counts)))
    sequence_ranges = np.stack([starts, stops], axis=1).repeat(frame_counts, axis=0)
    return CropDataset(jnp.asarray(pixels), jnp.asarray(boxes), jnp.asarray(sequence_ranges, jnp.int32))


def _extract_crop(frame: inputs.Pixels, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crops `frame` around `box` as a tracker does. Returns the pixels and the box in their coordinates."""
    region = np.r_[box[:2] - box[2:] * (MIN_CONTEXT_FACTOR - 1) / 2, box[2:] * MIN_CONTEXT_FACTOR]
    view = views.cut(frame, views.window_over(region, CROP_SIZE), CROP_SIZE)
    return np.asarray(view.pixels), np.asarray(views.box_in_view(view, jnp.asarray(box)))


def _sample_background_box(
    rng: np.random.Generator, target_box: np.ndarray, frame_shape: tuple[int, ...]
) -> np.ndarray:
    """Samples a box of about the size of `target_box`, disjoint from it if `frame_shape` has room."""
    frame_size = np.array(frame_shape[1::-1])
    size = np.minimum(np.maximum(target_box[2:], 24) * np.exp(rng.normal(0, 0.3, 2)), frame_size / 4)
    centers = rng.uniform(size, frame_size - size, (16, 2))
    gaps = (np.abs(centers - target_box[:2] - target_box[2:] / 2) - target_box[2:] / 2) / size
    return np.r_[centers[np.minimum(gaps.max(axis=1), 1.2).argmax()] - size / 2, size]
