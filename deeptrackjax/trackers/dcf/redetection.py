"""Searches the frame for a lost target, one large tile per frame."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from deeptrackjax.core import boxes
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.cues import mean_pool
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dcf import features, fourier
from deeptrackjax.trackers.dcf.appearance import AppearanceModel
from deeptrackjax.trackers.dcf.config import FastConfig
from deeptrackjax.trackers.dcf.features import Cue
from deeptrackjax.trackers.dcf.motion import MotionState

VIEW_SIZE = 320
TILE_FACTOR = 4  # A tile's side over the search region's.
DOWNSAMPLING = 2  # Of a tile's cells. The step that follows searches at full resolution.
VALID_FRACTION = 0.85  # Of a tile's side. Nearer to its border, the circular correlation wraps around.
DISTANCE_PENALTY = 0.3  # The fraction of its score that a position loses far from the last box.
MIN_RESPONSE = 0.15  # The normalized response above which the search region moves to a position.


def get_tile_cells(config: FastConfig) -> int:
    """Returns the number of cells along a tile's side."""
    return config.cells // DOWNSAMPLING * TILE_FACTOR


def get_tile(config: FastConfig, motion: MotionState) -> Box:
    """Returns the next tile. The first is around the last box, and the rest scan the frame cyclically."""
    size = motion.smoothed_size * motion.region_factor * TILE_FACTOR
    index = motion.lost_frames - config.redetection_delay - 1
    counts = jnp.ceil(motion.frame_size / (VALID_FRACTION * size)).astype(jnp.int32)
    center = (jnp.stack([index, index // counts[0]]) % counts + 0.5) / counts * motion.frame_size
    is_local = (index == 0) & (counts.prod() > 1)
    return boxes.from_centre(jnp.where(is_local, boxes.centre(motion.box), center), size)


def search_tile(
    config: FastConfig, cues: Sequence[Cue], model: AppearanceModel, motion: MotionState, view: View
) -> MotionState:
    """Moves the search center to the tile's best position outside all neighbors, if it scores enough.

    Args:
        config: The tracker's settings.
        cues: The functions that `config.cues` names.
        model: The target's appearance. Only the "fixed" filter is used.
        motion: The target's motion.
        view: The frame's pixels over `get_tile(config, motion)`.
    """
    cells, tile = get_tile_cells(config), get_tile(config, motion)
    kernel = mean_pool(model.filters["fixed"].kernel * fourier.make_hann_window(config.cells), DOWNSAMPLING)
    padding = cells - kernel.shape[-1]
    kernel = jnp.pad(kernel * TILE_FACTOR**2, [(0, 0), *[(padding // 2, padding - padding // 2)] * 2])
    maps = features.compute_features(config, cues, features.extract_patch(view, tile, cells))
    scores = fourier.to_maps(fourier.correlate(fourier.to_spectra(kernel), fourier.to_spectra(maps)))
    scores = scores.ravel() / model.mean_peaks["fixed"]

    shifts = fourier.get_circular_shifts(cells).reshape(-1, 2)
    positions = boxes.centre(tile) + shifts * boxes.size(tile)
    is_in_frame = (positions >= 0) & (positions <= view.frame_size)
    is_valid = ((np.abs(shifts) <= VALID_FRACTION / 2) & is_in_frame).all(axis=1)
    for neighbor in motion.neighbors[:, :4]:
        # A neighbor's peak extends up to two cells beyond its box.
        radii = boxes.size(neighbor) / 2 + 2 * boxes.size(tile) / cells * (neighbor[2] > 0)
        is_valid &= (jnp.abs(positions - boxes.centre(neighbor)) >= radii).any(axis=1)
    distances = jnp.linalg.norm((positions - boxes.centre(motion.box)) / boxes.size(tile), axis=1)
    weighted_scores = scores * (1 - DISTANCE_PENALTY * jnp.minimum(2 * distances, 1))
    best = jnp.where(is_valid, weighted_scores, -jnp.inf).argmax()
    is_candidate = is_valid[best] & (scores[best] > MIN_RESPONSE)
    return motion._replace(search_center=jnp.where(is_candidate, positions[best], motion.search_center))
