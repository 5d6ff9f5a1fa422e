"""Finds the targets of one video that a tracker could confuse, for `MutualExclusion`."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from deeptrackjax.core import boxes

DUPLICATE_IOU = 0.5  # Initial boxes that overlap more are meant to follow the same object.
MAX_AREA_RATIO = 3  # Beyond it, one target may be a part of the other, such as a person's face.


class NeighborIndex:
    """Each target's last known box, and the pairs of targets that were started on the same object."""

    def __init__(self) -> None:
        self._boxes: dict[int, np.ndarray] = {}
        self._duplicates: dict[int, set[int]] = {}

    def add_target(self, id: int, box: ArrayLike) -> None:
        """Records the initial `box` of the target `id`."""
        box = np.asarray(box, np.float32)
        ious = boxes.overlap(box, np.reshape([*self._boxes.values()], (-1, 4)))
        self._duplicates[id] = {*np.array([*self._boxes], int)[ious > DUPLICATE_IOU].tolist()}
        for duplicate in self._duplicates[id]:
            self._duplicates[duplicate].add(id)
        self._boxes[id] = box

    def remove_target(self, id: int) -> None:
        """Forgets the target `id`."""
        self._boxes.pop(id, None)
        for duplicate in self._duplicates.pop(id, ()):
            self._duplicates[duplicate].discard(id)

    def dump_json(self) -> list:
        """Returns the index as JSON values."""
        return [(id, box.tolist(), sorted(self._duplicates.get(id, ()))) for id, box in self._boxes.items()]

    def load_json(self, entries: list) -> None:
        """Replaces the index with the result of `dump_json`."""
        self._boxes = {id: np.array(box, np.float32) for id, box, _ in entries}
        self._duplicates = {id: set(duplicates) for id, _, duplicates in entries}

    def find_neighbors(
        self, ids: list[int], predictions: Float[np.ndarray, "targets 5"], max_neighbors: int
    ) -> Float[np.ndarray, "targets max_neighbors 5"]:
        """Returns the predictions of each target's nearest neighbors, padded with zeros.

        Args:
            ids: The targets, in ascending order.
            predictions: Each target's predicted box and confidence; zeros if it is lost.
            max_neighbors: The number of neighbors per target.
        """
        is_visible = predictions[:, 2] > 0
        for id, prediction, visible in zip(ids, predictions, is_visible, strict=True):
            if visible or id not in self._boxes:
                self._boxes[id] = prediction[:4]
        last_boxes = np.array([self._boxes[id] for id in ids])
        centers, areas = last_boxes[:, :2] + last_boxes[:, 2:] / 2, last_boxes[:, 2] * last_boxes[:, 3]
        distances = np.linalg.norm(centers[:, None] - centers, axis=-1)
        is_smaller = areas[:, None] * MAX_AREA_RATIO < areas
        distances[is_smaller | is_smaller.T | ~is_visible | np.eye(len(ids), dtype=bool)] = np.inf
        for row, id in zip(distances, ids, strict=True):
            row[np.searchsorted(ids, [*self._duplicates.get(id, ())])] = np.inf
        order = distances.argsort(axis=1)[:, :max_neighbors]
        is_neighbor = np.isfinite(np.take_along_axis(distances, order, 1))
        neighbors = np.zeros((len(ids), max_neighbors, 5), np.float32)
        neighbors[:, : order.shape[1]] = predictions[order] * is_neighbor[..., None]
        return neighbors
