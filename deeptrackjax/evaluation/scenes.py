"""Synthetic videos with exact ground truth, for `demo`, `compare`, `inspect`, benchmarks and tests.

Stored comparisons hash these pixels, so the order of the random draws and the resampling must not change.
"""

import abc
from collections.abc import Generator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from tqdm import tqdm

from deeptrackjax.io import datasets, files
from deeptrackjax.io.annotations import box_files
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.io.video.frames import Frame, Source

CROSSING_FRAMES = 150  # The target of a `Scene` crosses the frame in this time, and then returns.
RANDOM_SCENE_SIZE = 320, 240
MAX_PAN = 40  # The camera's largest offset in a `RandomScene`, in pixels.
GROUND_TRUTH_NAME = "groundtruth.txt"
BILINEAR = Image.Resampling.BILINEAR

Sprite = tuple[Image.Image, tuple[int, int]]  # An RGBA image, and its top left corner in the frame.


class GeneratedScene(Source):
    """A `Source` whose frames are drawn on demand."""

    frame_rate = 30.0

    def __init__(self, ground_truth: np.ndarray) -> None:
        self.ground_truth = ground_truth.astype(np.float32)  # `[frames, 4]`, in whole pixels.
        self.frame_count: int | None = len(ground_truth)

    @abc.abstractmethod
    def draw_frame(self, number: int) -> Image.Image:
        """Returns the frame `number` as an RGB image."""

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields the frames from the number `start` on."""
        for number in range(start, len(self.ground_truth)):
            yield Frame(number, number / self.frame_rate, np.asarray(self.draw_frame(number)))


class Scene(GeneratedScene):
    """An easy scene at any resolution: the target moves along a fixed path, and passes behind a post."""

    def __init__(
        self,
        frame_count: int = CROSSING_FRAMES,
        size: tuple[int, int] = (640, 360),
        target_size: float = 60,
        seed: int = 0,
    ) -> None:
        """`size` is the frame's width and height, and `seed` selects the textures."""
        rng = np.random.default_rng(seed)
        width, height = size
        self._background = _make_texture(rng, size, cell_size=40, low=50, high=170)
        self._target = _make_target_texture(rng)
        post_size = max(round(target_size / 4), 1), height
        self._occluder = _make_texture(rng, post_size, cell_size=8, low=20, high=90)
        phase = np.pi * np.arange(frame_count) / CROSSING_FRAMES
        sizes = target_size * np.outer(1 + 0.3 * np.sin(phase) ** 2, [1.1, 0.9])
        # The path is a few target sizes long, so that the relative speed is similar at any resolution.
        amplitude = np.minimum([0.35 * width, 0.2 * height], [4 * target_size, 1.2 * target_size])
        centers = np.array(size) / 2 + amplitude * np.column_stack([-np.cos(phase), np.sin(3 * phase)])
        super().__init__(np.rint(np.hstack([centers - sizes / 2, sizes])))

    def draw_frame(self, number: int) -> Image.Image:
        """Returns the frame `number` as an RGB image."""
        x, y, width, height = self.ground_truth[number].astype(int).tolist()
        image, target = self._background.copy(), self._target.resize((width, height), BILINEAR)
        image.paste(target, (x, y), target)
        image.paste(self._occluder, (round(0.6 * image.width), 0))
        return image


class RandomScene(GeneratedScene):
    """A scene with a random mix of challenges.

    The target moves, rotates, and changes its size and appearance, while the camera pans and the illumination
    varies. The seed determines how much, as well as the blur, the camouflage, an occluder and a distractor.
    """

    def __init__(self, frame_count: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        width, height = RANDOM_SCENE_SIZE

        def sample_sine(max_amplitude: float, period: float) -> np.ndarray:
            cycles = np.arange(frame_count) / (period * rng.uniform(0.7, 1.4)) + rng.random()
            return max_amplitude * rng.uniform(0.2, 1) * np.sin(2 * np.pi * cycles)

        def sample_path() -> np.ndarray:
            return np.column_stack(
                [
                    size / 2 + sample_sine(size / 4, 70) + sample_sine(size / 25, 16)
                    for size in (width, height)
                ]
            )

        background_size = width + 2 * MAX_PAN, height + 2 * MAX_PAN
        self._background = _make_texture(rng, background_size, int(rng.integers(12, 50)), 30, 220)
        textures = [_make_target_texture(rng) for _ in range(2)]  # The target morphs between these.
        camouflage = self._background.resize(textures[0].size, box=(0, 0, 50, 50)).convert("RGBA")
        camouflage.putalpha(textures[0].getchannel("A"))
        camouflage_weight = rng.uniform(0, 0.7)
        self._textures = [Image.blend(image, camouflage, camouflage_weight).reduce(2) for image in textures]
        self._size = rng.uniform(26, 56) * np.exp(rng.uniform(-0.35, 0.35) * np.array([1, -1]))
        self._centers, self._distractor_centers = sample_path(), sample_path()
        self._pans = np.column_stack([sample_sine(MAX_PAN, 90), sample_sine(MAX_PAN, 90)]) + MAX_PAN
        self._scales, self._angles = np.exp(sample_sine(0.3, 130)), sample_sine(25, 110)
        self._gains, self._morph_weights = np.exp(sample_sine(0.5, 60)), 0.5 + sample_sine(0.5, 110)
        self._blur = ImageFilter.GaussianBlur(rng.uniform(0, 1.2))
        self._has_distractor, self._has_occluder = rng.random(2) < 0.4
        self._occluder = _make_texture(rng, (round(self._size[0] / 2), height), 8, 20, 120)
        # The box of a rotated target is only known once it has been drawn.
        targets = map(self._draw_target, range(frame_count))
        super().__init__(np.array([[*corner, *image.size] for image, corner in targets]))

    def draw_frame(self, number: int) -> Image.Image:
        """Returns the frame `number` as an RGB image."""
        (left, top), (width, height) = self._pans[number].round().tolist(), RANDOM_SCENE_SIZE
        image = self._background.crop((left, top, left + width, top + height))
        sprites = [self._draw_target(number)]
        if self._has_distractor:
            sprites.insert(
                0, _make_sprite(self._textures[0], self._distractor_centers[number], self._size, 0)
            )
        for sprite, corner in sprites:
            image.paste(sprite, corner, sprite)
        if self._has_occluder:
            image.paste(self._occluder, (width // 2, 0))
        lookup_table = np.minimum(np.arange(256) * self._gains[number], 255).tolist()
        return image.filter(self._blur).point(lookup_table * 3)

    def _draw_target(self, number: int) -> Sprite:
        texture = Image.blend(self._textures[0], self._textures[1], self._morph_weights[number])
        size = self._size * self._scales[number]
        return _make_sprite(texture, self._centers[number], size, self._angles[number])


def write_sequence(directory: Path, scene: GeneratedScene) -> None:
    """Writes `scene` to `directory` in VOT's layout. The ground truth comes last, and marks it complete."""
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(len(scene.ground_truth)):
        scene.draw_frame(number).save(directory / f"{number + 1:08}.jpg", quality=85)
    files.write_text(directory / GROUND_TRUTH_NAME, box_files.format_boxes(scene.ground_truth))


def write_scenes(root: Path, scene_count: int, frame_count: int) -> list[Sequence]:
    """Returns `scene_count` random scenes of `frame_count` frames, and writes those that `root` lacks."""
    directories = [root / f"scene{seed:02}" for seed in range(scene_count)]
    for seed, directory in enumerate(tqdm(directories, unit="scene", leave=False, disable=None)):
        if not (directory / GROUND_TRUTH_NAME).exists():
            write_sequence(directory, RandomScene(frame_count, seed))
    return [sequence for directory in directories for sequence in datasets.find_sequences(directory)]


def _make_texture(
    rng: np.random.Generator, size: tuple[int, int], cell_size: int, low: int, high: int
) -> Image.Image:
    """Returns colored noise of about `cell_size` pixels with finer gray noise, in the range `[low, high)`."""

    def make_noise(cell_size: int, channel_count: int) -> Image.Image:
        shape = size[1] // cell_size + 2, size[0] // cell_size + 2, channel_count
        noise = rng.integers(low, high, shape, np.uint8).repeat(3 // channel_count, axis=2)
        return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)

    return Image.blend(make_noise(cell_size, 3), make_noise(max(cell_size // 5, 1), 1), 0.4)


def _make_target_texture(rng: np.random.Generator) -> Image.Image:
    """Returns a bright RGBA square with spots and rounded corners."""
    image = _make_texture(rng, (256, 256), cell_size=64, low=130, high=256)
    draw = ImageDraw.Draw(image)
    for x, y, radius in rng.integers((30, 30, 15), (226, 226, 40), (12, 3)).tolist():
        draw.circle((x, y), radius, tuple(rng.integers(0, (256, 130, 130)).tolist()))
    alpha = Image.new("L", image.size)
    ImageDraw.Draw(alpha).rounded_rectangle((0, 0, 255, 255), 60, fill=255)
    image.putalpha(alpha)
    return image


def _make_sprite(texture: Image.Image, center: np.ndarray, size: np.ndarray, degrees: float) -> Sprite:
    """Resizes `texture` to `size`, rotates it by `degrees`, crops it tightly, and places it at `center`."""
    image = texture.resize(size.round().astype(int).tolist()).rotate(degrees, BILINEAR, expand=True)
    image = image.crop(image.getbbox())
    x, y = (center - np.array(image.size) / 2).round().astype(int).tolist()
    return image, (x, y)
