"""Training of a class detector, which DeepTrack uses as a fixed cue (section 3.3 of its paper)."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, UInt8
from PIL import Image

from deeptrackjax.core import boxes, losses
from deeptrackjax.core.backend import disable_x64
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import image_datasets
from deeptrackjax.io.video.images import read_image
from deeptrackjax.pretraining import training_loop
from deeptrackjax.pretraining.curves import Curves
from deeptrackjax.pretraining.recipes import DetectorConfig
from deeptrackjax.pretraining.training_loop import Metrics, TrainState
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.deeptrack import cues, network
from deeptrackjax.trackers.deeptrack.network import PATCH_SIZE, STRIDE, Weights

REGION_SIZE = 64  # The side of a training region, in pixels.
GRID_SIZE = network.get_grid_size(REGION_SIZE)  # The number of patches along that side.
MAX_BACKGROUND_IOU = 0.2
BACKGROUND_SAMPLE_COUNT = 2000  # Random boxes that are drawn to measure accuracy.

# A grayscale region, and for each of its patches the highest IoU with a labeled box.
Example = tuple[UInt8[np.ndarray, "size size"], Float[np.ndarray, "grid grid"]]
ClassScores = tuple[Float[np.ndarray, " objects"], Float[np.ndarray, " backgrounds"]]


class LabeledImage(NamedTuple):
    """A grayscale image with the boxes of all instances of the class."""

    image: Image.Image
    boxes: Float[np.ndarray, "n 4"]


def pretrain_detector(
    data_path: Path,
    output_path: Path,
    config: DetectorConfig,
    command: str | None = None,
    curves: Curves | None = None,
) -> dict[str, float]:
    """Trains a detector, writes its weights file and returns its held-out metrics.

    Args:
        data_path: Labels in a format that `image_datasets.read_labels` reads.
        output_path: The weights file to write.
        config: The settings.
        command: The command line to record in the file.
        curves: Gets the training loss.
    """
    labels = image_datasets.read_labels(data_path)
    weights, metrics = train_detector(labels, config, curves, show_progress=True)
    provenance = training_loop.make_provenance(config, command) | {"photos": len(labels), "held_out": metrics}
    weight_files.save_detector(output_path, weights, provenance)
    return metrics


@disable_x64
def train_detector(
    labels: dict[Path, np.ndarray],
    config: DetectorConfig,
    curves: Curves | None = None,
    show_progress: bool = False,
) -> tuple[Weights, dict[str, float]]:
    """Trains DeepTrack's CNN with a single cue, and returns its weights and held-out metrics.

    Args:
        labels: The `[n, 4]` boxes of each image file.
        config: The settings.
        curves: Gets the training loss.
        show_progress: Whether to show a progress bar.
    """
    if len(labels) < 2:
        raise InputError(f"a detector needs at least two labeled images, not {len(labels)}")
    rng = np.random.default_rng(config.seed)
    images = [LabeledImage(Image.fromarray(read_image(path)).convert("L"), labels[path]) for path in labels]
    images = [images[index] for index in rng.permutation(len(images))]
    held_out_count = min(max(round(config.held_out * len(images)), 1), len(images) - 1)
    schedule = optax.cosine_decay_schedule(config.rate, config.steps)
    optimizer = optax.adamw(schedule, weight_decay=config.weight_decay)
    update = jax.jit(functools.partial(train_step, optimizer))

    def step(state: TrainState, _index: int) -> tuple[TrainState, Metrics]:
        indices = rng.integers(held_out_count, len(images), config.batch_size)
        examples = [_sample_example(rng, images[index]) for index in indices]
        return update(state, *map(np.stack, zip(*examples, strict=True)))

    weights = network.init_weights(jax.random.key(config.seed), 1)
    state = TrainState(weights, optimizer.init(weights))
    weights = training_loop.run_training(
        step,
        state,
        range(config.steps),
        name="detector",
        curves=curves,
        log_interval=training_loop.LOG_INTERVAL,
        show_progress=show_progress,
    ).params
    training_scores = _score_classes(rng, weights, images[held_out_count:])
    held_out_scores = _score_classes(rng, weights, images[:held_out_count])
    return weights, _compute_metrics(training_scores, held_out_scores)


def train_step(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    regions: UInt8[Array, "batch size size"],
    ious: Float[Array, "batch grid grid"],
) -> tuple[TrainState, Metrics]:
    """Returns `state` after one update of `optimizer` on `regions` with the patch IoUs `ious`, and the loss.

    The loss of a patch is (1 + 10 y) times the cross-entropy of σ(score) and y = `losses.overlap_target`.
    """

    def loss(weights: Weights) -> Array:
        targets = losses.overlap_target(ious)
        cross_entropy = optax.sigmoid_binary_cross_entropy(_score_patches(weights, regions), targets)
        return ((1 + 10 * targets) * cross_entropy).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return training_loop.apply_gradients(optimizer, state, gradients), {"loss": value}


@jax.jit
def _score_patches(
    weights: Weights, regions: UInt8[Array, "batch size size"]
) -> Float[Array, "batch grid grid"]:
    cue_images = cues.compute_cue_images([cues.CLASS_CUE], cues.Regions(regions / 255))
    return network.compute_scores(weights, network.transform_images(cue_images))


def _sample_example(rng: np.random.Generator, labeled: LabeledImage) -> Example:
    """Samples a region of `labeled`, mostly around a jittered object box, with a random flip and rotation."""
    if rng.random() < 0.25:
        box = _sample_uniform_box(rng, labeled)
    else:
        box = rng.choice(labeled.boxes)
        size = box[2:] * np.exp(rng.normal(0, rng.choice([0.05, 0.3])) + rng.normal(0, 0.07, 2))
        box = np.r_[box[:2] + box[2:] * rng.uniform(0.3, 0.7, 2) - size / 2, size]
    region, ious = _extract_region(labeled, box)
    flip = rng.choice([-1, 1])
    rotated = np.asarray(region.rotate(rng.normal(0, 8), Image.Resampling.BILINEAR))
    return rotated[:, ::flip], ious[:, ::flip]


def _sample_uniform_box(rng: np.random.Generator, labeled: LabeledImage) -> np.ndarray:
    """Samples a box at a uniform position in `labeled`, at 0.3 to 1 times the size of a labeled box."""
    size = np.minimum(rng.choice(labeled.boxes)[2:] * rng.uniform(0.3, 1), labeled.image.size)
    return np.r_[rng.random(2) * (labeled.image.size - size), size]


def _extract_region(labeled: LabeledImage, box: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    """Returns the region of `labeled` whose center patch is `box`, and the IoU of each patch."""
    center, radius = box[:2] + box[2:] / 2, box[2:] * REGION_SIZE / PATCH_SIZE / 2
    origin = np.floor(center - radius)
    left, top, right, bottom = map(int, (*origin, *np.ceil(center + radius)))
    region = labeled.image.crop((left, top, right, bottom)).resize(
        (REGION_SIZE, REGION_SIZE),
        Image.Resampling.BILINEAR,
        (*(center - radius - origin), *(center + radius - origin)),
    )
    offsets = (np.arange(GRID_SIZE) - GRID_SIZE // 2) * STRIDE / PATCH_SIZE
    x, y = np.meshgrid(offsets * box[2], offsets * box[3])
    patch_boxes = box + np.stack([x, y, np.zeros_like(x), np.zeros_like(x)], axis=-1)
    return region, boxes.overlap(patch_boxes[:, :, None], labeled.boxes).max(axis=-1).astype(np.float32)


def _score_classes(rng: np.random.Generator, weights: Weights, images: list[LabeledImage]) -> ClassScores:
    """Returns the scores under `weights` of the labeled boxes of `images`, and of random background boxes."""

    def score_box(labeled: LabeledImage, box: np.ndarray) -> tuple[float, float]:
        region, ious = _extract_region(labeled, box)
        scores = np.asarray(_score_patches(weights, jnp.asarray(np.asarray(region)[None])))[0]
        return scores[GRID_SIZE // 2, GRID_SIZE // 2], ious[GRID_SIZE // 2, GRID_SIZE // 2]

    object_scores = np.array([score_box(labeled, box)[0] for labeled in images for box in labeled.boxes])
    sampled = [images[index] for index in rng.integers(len(images), size=BACKGROUND_SAMPLE_COUNT)]
    scores, ious = np.array([score_box(labeled, _sample_uniform_box(rng, labeled)) for labeled in sampled]).T
    return object_scores, scores[ious < MAX_BACKGROUND_IOU]


def _compute_metrics(training_scores: ClassScores, held_out_scores: ClassScores) -> dict[str, float]:
    """Returns the metrics of `held_out_scores`, at the threshold that is best for `training_scores`."""

    def compute_balanced_accuracy(scores: ClassScores, threshold: float) -> float:
        return float(np.mean(scores[0] >= threshold) + np.mean(scores[1] < threshold)) / 2

    threshold = max(training_scores[0], key=functools.partial(compute_balanced_accuracy, training_scores))
    object_scores, background_scores = held_out_scores
    return {
        "objects": len(object_scores),
        "backgrounds": len(background_scores),
        "balanced_accuracy": compute_balanced_accuracy(held_out_scores, threshold),
        "roc_auc": float(np.mean(object_scores[:, None] > background_scores)),
    }
