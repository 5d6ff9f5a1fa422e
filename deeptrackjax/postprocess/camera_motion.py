"""Estimates a camera's pan, zoom and roll over a video, from the background around the targets."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from deeptrackjax.postprocess.registration import Keyframe, MaskedImage, Registration, Similarity

# Frames are scaled into this range. A smaller image would have too few templates.
MIN_WORKING_PIXELS, MAX_WORKING_PIXELS = 60_000, 160_000
SEARCH_RADIUS, CELL_COUNT = 8, 64
# A reduced image gives a step that is too far from its prediction, or too blurred, for the working image.
COARSE_PIXELS, COARSE_SEARCH_RADIUS, COARSE_CELL_COUNT = 16_000, 24, 36
# A keyframe is replaced beyond this zoom or roll, or this pan as a fraction of the image's size.
MAX_KEYFRAME_DISTORTION, MAX_KEYFRAME_SHIFT = 0.05, 0.1
# Fractions of an earlier inlier count. Below the second, the rest are probably an overlay such as text.
WEAK_INLIER_FRACTION, MIN_INLIER_FRACTION = 0.6, 0.25
WEIGHT_UPDATE_RATE, MIN_WEIGHT = 0.2, 0.2
MAX_EXTRAPOLATED_FRAMES = 3
# A failure is slow, so after this many in a row only every few images are tried.
BACKOFF_FAILURE_COUNT, BACKOFF_PERIOD = 15, 4
MAX_STATIC_DISPLACEMENT = 1.0  # Working pixels.


class CameraTracker:
    """Registers each image to a keyframe, so that errors accumulate only when the view changes.

    A template's weight follows whether it has been an inlier, so an object that enters does not take over.
    """

    def __init__(self, image: MaskedImage) -> None:
        self._keyframe = Keyframe(image, SEARCH_RADIUS, CELL_COUNT)
        self._keyframe_pose = Similarity()  # From the keyframe to the first image.
        self._transform = Similarity()  # From the keyframe to the previous image.
        self._step = Similarity()  # The camera's velocity, per image.
        self._previous_image = image
        self._inlier_count = self._max_inlier_count = self._failure_count = 0

    def step(self, image: MaskedImage) -> tuple[Similarity, bool]:
        """Returns the transform from the next `image` to the first, and whether it was measured.

        If not, the camera keeps its velocity for `MAX_EXTRAPOLATED_FRAMES`, and is then taken to be static.
        """
        is_skipped = self._failure_count > BACKOFF_FAILURE_COUNT and self._failure_count % BACKOFF_PERIOD
        if registration := None if is_skipped else self._register_image(image):
            step = registration.transform.compose_transform(self._transform.compute_inverse())
            self._step = Similarity() if self._failure_count else step
            self._transform, self._failure_count = registration.transform, 0
            self._update_keyframe(image, registration)
        else:
            self._failure_count += 1
            if self._failure_count <= MAX_EXTRAPOLATED_FRAMES:
                self._transform = self._step.compose_transform(self._transform)
            else:
                self._step = Similarity()
        self._previous_image = image
        return self._get_pose(), bool(registration and registration.is_reliable)

    def _get_pose(self) -> Similarity:
        return self._keyframe_pose.compose_transform(self._transform.compute_inverse())

    def _register_image(self, image: MaskedImage) -> Registration | None:
        """Tries the keyframe at the predicted pose and at a coarse estimate, and then the previous image."""
        registration = _accept_registration(
            self._keyframe.register_image(image, self._step.compose_transform(self._transform))
        )
        if _count_inliers(registration) > WEAK_INLIER_FRACTION * (self._inlier_count or CELL_COUNT):
            return registration
        coarse = _register_coarsely(self._previous_image, image)
        step = coarse.transform if coarse else Similarity()
        if step != self._step:
            retry = _accept_registration(
                self._keyframe.register_image(image, step.compose_transform(self._transform))
            )
            registration = max(registration, retry, key=_count_inliers)
        if _count_inliers(registration) > MIN_INLIER_FRACTION * self._inlier_count:
            return registration
        keyframe = self._make_keyframe(self._previous_image)
        registration = _accept_registration(keyframe.register_image(image, step))
        if coarse and coarse.is_reliable and not registration:
            registration = coarse._replace(is_inlier=np.zeros(len(keyframe.points), bool))
        if registration:  # Otherwise the old keyframe is kept, since the background may only be hidden.
            self._set_keyframe(keyframe)
        return registration

    def _update_keyframe(self, image: MaskedImage, registration: Registration) -> None:
        weights = self._keyframe.weights
        weights += WEIGHT_UPDATE_RATE * (np.maximum(registration.is_inlier, MIN_WEIGHT) - weights)
        self._inlier_count = _count_inliers(registration)
        self._max_inlier_count = max(self._max_inlier_count, self._inlier_count)
        center = image.get_center()
        if (
            self._inlier_count <= WEAK_INLIER_FRACTION * self._max_inlier_count
            or abs(self._transform.linear - 1) > MAX_KEYFRAME_DISTORTION
            or abs(self._transform.apply(center) - center) > MAX_KEYFRAME_SHIFT * math.sqrt(image.pixels.size)
        ):
            self._set_keyframe(self._make_keyframe(image))

    def _make_keyframe(self, image: MaskedImage) -> Keyframe:
        """Returns a keyframe whose templates have the weights of the nearest current ones."""
        keyframe = Keyframe(image, SEARCH_RADIUS, CELL_COUNT)
        if len(self._keyframe.points) and not self._failure_count:
            distances = abs(keyframe.points[:, None] - self._transform.apply(self._keyframe.points))
            keyframe.weights = self._keyframe.weights[distances.argmin(axis=1)]
        return keyframe

    def _set_keyframe(self, keyframe: Keyframe) -> None:
        self._keyframe, self._keyframe_pose = keyframe, self._get_pose()
        self._transform, self._max_inlier_count = Similarity(), 0


def make_working_image(pixels: np.ndarray, boxes: np.ndarray, pixel_aspect: float) -> MaskedImage:
    """Returns a frame in gray, with square pixels, at the working size.

    Args:
        pixels: The frame, uint8 `[H, W, 3]` or `[H, W]`.
        boxes: The targets, `[boxes, 4]`.
        pixel_aspect: A pixel's width over its height.
    """
    height, width = pixels.shape[:2]
    factor = math.ceil(math.sqrt(width * height / MAX_WORKING_PIXELS))
    # Averaging the channels as adjacent columns is faster than converting to gray first.
    image = Image.fromarray(pixels.reshape(height, -1)).reduce(factor).reduce((pixels[0, 0].size, 1))
    scale = max(1 / factor, math.sqrt(MIN_WORKING_PIXELS / (width * height)))
    scales = scale * pixel_aspect ** np.array([0.5, -0.5])
    reduced_image = MaskedImage(_smooth_image(np.asarray(image, np.float32)), boxes / factor, 1 / factor)
    return _scale_image(reduced_image, factor * scales)


def normalize_poses(poses: Sequence[Similarity], image: MaskedImage) -> np.ndarray:
    """Returns a shot's poses relative to its first, in units of a frame's pixel height, as `[poses, 2]`.

    All are the identity if none moves the middle of a working `image` by over `MAX_STATIC_DISPLACEMENT`.
    """
    linears, offsets = np.transpose([poses[0].compute_inverse().compose_transform(pose) for pose in poses])
    center_shifts = (linears - 1) * image.get_center()
    displacements = abs(center_shifts + offsets) + abs(center_shifts) / 2
    if displacements.max() <= MAX_STATIC_DISPLACEMENT:
        return np.tile(Similarity(), (len(poses), 1))
    return np.column_stack([linears, offsets / image.scale])


def _smooth_image(pixels: np.ndarray) -> np.ndarray:
    """Applies a 3x3 binomial filter, without which noise would hide the peaks of a faint texture."""
    pixels = np.pad(pixels, 1, "edge")
    pixels = pixels[:-2] + 2 * pixels[1:-1] + pixels[2:]
    return (pixels[:, :-2] + 2 * pixels[:, 1:-1] + pixels[:, 2:]) / 16


def _accept_registration(registration: Registration | None) -> Registration | None:
    """Rejects motion that only part of the image shows, which is probably an object's.

    A static part is accepted, so that an object which hides the rest does not become the background.
    """
    is_accepted = registration and (registration.is_reliable or registration.transform == Similarity())
    return registration if is_accepted else None


def _count_inliers(registration: Registration | None) -> int:
    return int(registration.is_inlier.sum()) if registration else 0


def _scale_image(image: MaskedImage, scales: np.ndarray) -> MaskedImage:
    """Scales x and y by exactly `scales`, dropping any fraction of a pixel at the right and the bottom."""
    original = Image.fromarray(image.pixels)
    size = np.maximum(scales * original.size, 1).astype(int)
    right, bottom = np.minimum(size / scales, original.size)
    scaled = original.resize(tuple(size.tolist()), Image.Resampling.BICUBIC, (0, 0, right, bottom))
    return MaskedImage(np.asarray(scaled), image.boxes * np.tile(scales, 2), image.scale * scales[1])


def _register_coarsely(previous_image: MaskedImage, image: MaskedImage) -> Registration | None:
    scales = np.full(2, math.sqrt(COARSE_PIXELS / image.pixels.size))
    keyframe = Keyframe(_scale_image(previous_image, scales), COARSE_SEARCH_RADIUS, COARSE_CELL_COUNT)
    if not (registration := keyframe.register_image(_scale_image(image, scales), Similarity())):
        return None
    linear, offset = registration.transform
    return registration._replace(transform=Similarity(linear, offset / scales[0]))
