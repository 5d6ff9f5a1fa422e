"""Adds colour to DeepTrack, whose own cues are all grey.

    python examples/colour_cue.py
    deeptrackjax demo --tracker=deeptrack --cues=contrast-3-3,gradient,examples/colour_cue.py:red_green

A cue is a function from a region's RGB planes, `[3, side, side]` in [0, 1], to one `[side, side]` image.
"""

import numpy as np
from jax import Array

import deeptrackjax

GAIN = 8  # Brings colour differences to about ±1, as large as the built-in cues.


def red_green(rgb: Array) -> Array:
    """The red-green opponent channel."""
    red, green, _ = rgb
    return GAIN * (red - green) / 2


def blue_yellow(rgb: Array) -> Array:
    """The blue-yellow opponent channel."""
    red, green, blue = rgb
    return GAIN * (blue - (red + green) / 2) / 2


def make_camouflaged_square() -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames and boxes of a red square on a green background of the same brightness."""
    frames = np.full((12, 120, 160, 3), (90, 141, 110), np.uint8)
    boxes = np.array([[30 + 4 * t, 30 + 2 * t, 32, 32] for t in range(len(frames))])
    for frame, (x, y, width, height) in zip(frames, boxes, strict=True):
        frame[y : y + height, x : x + width] = (190, 90, 110)
    noise = np.random.default_rng(0).integers(8, size=frames.shape, dtype=np.uint8)
    return frames + noise, boxes


def main() -> None:
    frames, boxes = make_camouflaged_square()
    cues = ["contrast-3-3", "gradient", f"{__file__}:red_green", f"{__file__}:blue_yellow"]
    *_, last = deeptrackjax.track(frames, boxes[0], tracker="deeptrack", cues=cues)
    x, y, width, height = last.box - boxes[-1]
    print(f"centre error in the last frame, in pixels: {np.hypot(x + width / 2, y + height / 2):.1f}")


if __name__ == "__main__":
    main()
