"""Drawing boxes, masks and labels on frames."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from deeptrackjax.io.video.frames import Frame, copy_as_rgb

if TYPE_CHECKING:
    from deeptrackjax.core.tracker import Estimate

TARGET_COLORS = ((255, 214, 0), (0, 229, 255), (118, 255, 3), (255, 110, 199), (255, 145, 0), (179, 157, 255))
LOST_COLOR = (255, 64, 64)
CAPTION_COLOR = (255, 255, 255)
MASK_OPACITY = np.uint8(115)  # Out of 255.


class OverlayPatch(NamedTuple):
    """An opaque rectangle that lies within the image."""

    left: int
    top: int
    right: int
    bottom: int
    colors: np.ndarray  # uint8 [h, w, 3], resized bilinearly to the rectangle.
    mask: np.ndarray | None  # Of the rectangle's size. If given, only its nonzero pixels are drawn.


class Canvas:
    """An image and a list of patches to draw over it. `np.asarray` composites them as RGB.

    The image is never modified, so an encoder can reuse its decoded planes and convert only the patches.
    Positions and sizes are in pixels, and whatever is drawn is clipped to the image.
    """

    def __init__(self, image: ArrayLike) -> None:
        self.image = image
        self.shape = (*np.shape(image)[:2], 3)
        self.patches: list[OverlayPatch] = []

    def get_region(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Returns the original pixels of a rectangle, which must lie within the image."""
        return cast(np.ndarray, self.image)[top : top + height, left : left + width]

    def fill_rectangle(self, left: int, top: int, width: int, height: int, colors: ArrayLike) -> None:
        """Fills a rectangle with `colors`: one RGB color, or a grid that is resized to the visible part."""
        self._add_patch(left, top, width, height, np.array(colors, np.uint8, ndmin=3))

    def paste_pixels(self, left: int, top: int, pixels: np.ndarray) -> None:
        """Draws RGB `pixels` with their top left corner at (`left`, `top`)."""
        self._add_patch(left, top, pixels.shape[1], len(pixels), self._clip_to_image(left, top, pixels))

    def fill_mask(self, left: int, top: int, mask: np.ndarray, color: ArrayLike) -> None:
        """Draws one RGB `color` where `mask` is nonzero, with its top left corner at (`left`, `top`)."""
        colors = np.array(color, np.uint8, ndmin=3)
        self._add_patch(left, top, mask.shape[1], len(mask), colors, self._clip_to_image(left, top, mask))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        pixels = copy_as_rgb(np.asarray(self.image))
        for patch in self.patches:
            draw_patch(patch, patch.colors, pixels)
        return np.asarray(pixels, dtype)

    def _clip_to_image(self, left: int, top: int, values: np.ndarray) -> np.ndarray:
        return values[max(-top, 0) : self.shape[0] - top, max(-left, 0) : self.shape[1] - left]

    def _add_patch(
        self, left: int, top: int, width: int, height: int, colors: np.ndarray, mask: np.ndarray | None = None
    ) -> None:
        right, bottom = min(left + width, self.shape[1]), min(top + height, self.shape[0])
        left, top = max(left, 0), max(top, 0)
        if left < right and top < bottom:
            self.patches.append(OverlayPatch(left, top, right, bottom, colors, mask))


Effect = Callable[[Frame], Canvas | np.ndarray]  # Maps an input frame to the image to encode.


def draw_patch(patch: OverlayPatch, values: np.ndarray, plane: np.ndarray, subsampling: int = 1) -> None:
    """Draws a patch in place.

    Args:
        patch: The rectangle and mask.
        values: The patch's colors, converted to the components of `plane`.
        plane: An RGB image, or one plane of a YUV image.
        subsampling: Image pixels per sample of `plane` along each axis: 2 for the chroma planes of 4:2:0.
    """
    top, left = patch.top // subsampling, patch.left // subsampling
    region = plane[top : -(-patch.bottom // subsampling), left : -(-patch.right // subsampling)]
    if values.shape[:2] not in ((1, 1), region.shape[:2]):
        values = np.asarray(Image.fromarray(values).resize(region.shape[1::-1], Image.Resampling.BILINEAR))
    if patch.mask is None:
        region[:] = values
    else:
        rows, columns = np.divmod(np.flatnonzero(patch.mask), patch.mask.shape[1])
        region[(rows + patch.top) // subsampling - top, (columns + patch.left) // subsampling - left] = (
            values[0, 0]
        )


class BoxEstimate(Protocol):
    """The fields of an estimate that `draw_boxes` reads."""

    @property
    def box(self) -> ArrayLike: ...
    @property
    def confidence(self) -> ArrayLike: ...
    @property
    def lost(self) -> ArrayLike: ...


def draw_boxes(canvas: Canvas, estimates: Mapping[int, BoxEstimate], frame: Frame | None = None) -> Canvas:
    """Draws each target's box, id and confidence on `canvas`, and returns it.

    `estimates` is keyed by target id. If `frame` is given, its number and time are drawn as a caption.
    """
    thickness = max(min(canvas.shape[:2]) // 300, 2)
    font_size = 6 * thickness
    if frame is not None:
        # The text differs on every frame, so it is rendered and cached one character at a time.
        text = f"frame {frame.number}  {frame.time:.2f} s"
        caption = np.hstack([_render_label(character, CAPTION_COLOR, font_size, 0) for character in text])
        canvas.paste_pixels(0, max(canvas.shape[0] - len(caption), 0), caption)
    for target_id, estimate in estimates.items():
        color = LOST_COLOR if estimate.lost else TARGET_COLORS[target_id % len(TARGET_COLORS)]
        x, y, w, h = np.rint(estimate.box).astype(int).tolist()
        for left, top, width, height in (x, y, w, 0), (x, y + h, w, 0), (x, y, 0, h), (x + w, y, 0, h):
            left, top = left - thickness // 2, top - thickness // 2
            canvas.fill_rectangle(left, top, width + thickness, height + thickness, color)
        status = "lost" if estimate.lost else f"{estimate.confidence:.2f}"
        label = _render_label(f"{target_id}: {status}", color, font_size)
        canvas.paste_pixels(max(x, 0), max(y - len(label), 0), label)
    return canvas


def draw_masks(canvas: Canvas, estimates: Mapping[int, "Estimate"]) -> Canvas:
    """Blends each target's color into its mask on `canvas`, and returns it. `estimates` is keyed by id.

    Call it before any other drawing, because its patches cover the whole rectangle around each mask.
    """
    from deeptrackjax.core import masks  # It imports JAX, which `render` must not load.

    if not (segments := masks.shown(estimates)):
        return canvas
    label_map, areas = masks.labelled(segments, canvas.shape)
    for rows, columns in areas.values():
        if not (labels := label_map[rows, columns]).any():
            continue
        region = Image.fromarray(
            copy_as_rgb(canvas.get_region(columns.start, rows.start, *labels.shape[::-1]))
        )
        for label in np.unique(labels[labels > 0]):  # Another target's mask can extend into this area.
            color = TARGET_COLORS[(label - 1) % len(TARGET_COLORS)]
            region.paste(color, mask=Image.fromarray((labels == label) * MASK_OPACITY))
        canvas.paste_pixels(columns.start, rows.start, np.asarray(region))
    return canvas


def save_with_grid(pixels: np.ndarray, path: Path) -> None:
    """Saves `pixels` to `path` with a coordinate grid, so that a box can be read off without a display."""
    from matplotlib.figure import Figure

    height, width = pixels.shape[:2]
    figure = Figure(figsize=(12, np.clip(12 * height / width, 3, 16)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    axes.locator_params(nbins=20, steps=[1, 2, 5, 10])
    axes.grid(color="yellow", alpha=0.5, linewidth=0.6)
    axes.set(xlabel="x", ylabel="y")
    figure.savefig(path, dpi=120)


@functools.lru_cache(maxsize=1024)
def _render_label(text: str, background: tuple[int, int, int], font_size: int, margin: int = 2) -> np.ndarray:
    font = ImageFont.load_default(font_size)
    label = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, font_size + 3), background)
    ImageDraw.Draw(label).text((margin, 0), text, fill="black", font=font)
    return np.asarray(label)
