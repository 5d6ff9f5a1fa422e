"""The accuracy and speed of `precise`, and the agreement of its SAM 2.1 with the one in transformers."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax.typing import VariableDict
from PIL import Image
from tqdm import tqdm

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.layers import IMAGENET_MEAN, IMAGENET_STD
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.evaluation import metrics, trials
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.io import hub
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.trackers.sam2 import builder, memory
from deeptrackjax.trackers.sam2.config import MAX_MEMORIES
from deeptrackjax.trackers.sam2.decoder import PointLabel
from deeptrackjax.trackers.sam2.network import Sam
from deeptrackjax.tracking import api, factory, registry
from experiments.benchmarks import timing

PUBLISHED_INPUT_SIZE = 1024
COMPARED_FRAME_COUNT = 10
CORNER_LABELS = PointLabel.TOP_LEFT, PointLabel.BOTTOM_RIGHT


def benchmark_accuracy(spec: TrackerSpec, sequences: list[Sequence], output_directory: Path) -> ResultTable:
    """Scores one pass from the first box of each sequence, and stores the boxes for `report`.

    J, the mean mask IoU, needs a `masks.npz` with the boolean array `masks` in the sequence's directory.
    """
    tracker, rows = factory.get_cached_tracker(spec), []
    for sequence in tqdm(sequences, unit="sequence"):
        path = sequence.directory / "masks.npz"
        true_masks, mask_ious, frame_rows = iter(np.load(path)["masks"] if path.exists() else ()), [], []
        estimates = api.track(sequence.read_frames(), sequence.ground_truth[0] - sequence.origin, tracker)
        for estimate, seconds in timing.time_iterations(estimates):
            frame_rows.append((estimate.box + sequence.origin, seconds, estimate.trained, estimate.lost))
            if (true_mask := next(true_masks, None)) is not None:
                mask_ious.append(_compute_mask_iou(estimate.mask, true_mask))
        result = trials.TrialResult.from_rows(frame_rows)
        timing.write_result(output_directory, "precise", sequence, result)
        auc = metrics.compute_scores(metrics.compute_sequence_errors(result.boxes, sequence))["auc"]
        rows.append((sequence.name, auc, np.mean(mask_ious) if mask_ious else np.nan))
    data = pd.DataFrame(rows, columns=["Sequence", "AUC", "J"])
    data.loc[len(data)] = ["Mean", data["AUC"].mean(), data["J"].mean()]
    return ResultTable("Accuracy of precise", data, na_rep="-")


def benchmark_agreement(spec: TrackerSpec, sequence: Sequence) -> ResultTable:
    """Compares this package's SAM with transformers', both run as published on whole frames of `sequence`."""
    weights = spec.weights or builder.DEFAULT_CHECKPOINT
    rows = [
        (f"{size} px", *compare_with_transformers(weights, sequence, size)) for size in _get_input_sizes(spec)
    ]
    data = pd.DataFrame(rows, columns=["Input", "Least mask IoU", "Mean difference of logits", "Largest"])
    return ResultTable(f"Against transformers over {COMPARED_FRAME_COUNT} frames", data, default_format=".5f")


def benchmark_speed(spec: TrackerSpec, sequences: list[Sequence], frame_count: int) -> ResultTable:
    """Measures the frame rate of `precise` on the first `frame_count` frames of each sequence.

    The cost of transformers' model does not depend on the image, so it is timed on one sequence, once its
    memory bank is full.
    """

    def measure_fps(spec: TrackerSpec, sequences: list[Sequence]) -> float:
        tracker, seconds = factory.get_cached_tracker(spec), []
        for sequence in sequences:
            frames = itertools.islice(sequence.read_frames(), frame_count)
            seconds.append(
                trials.run_trial(tracker, frames, sequence.ground_truth[0] - sequence.origin).seconds[1:]
            )
        return 1 / np.concatenate(seconds).mean()

    fps = {
        "precise": measure_fps(spec, sequences),
        "precise, --most_rests=0": measure_fps(registry.resolve_spec(spec, most_rests=0), sequences[:1]),
    }
    for size in _get_input_sizes(spec):
        steps = _run_transformers(
            spec.weights or builder.DEFAULT_CHECKPOINT, *_load_inputs(sequences[0], size)
        )
        fps[f"transformers, {size} px"] = 1 / np.mean([seconds for _, seconds in steps][MAX_MEMORIES:])
    rows = [(name, value, fps["precise"] / value) for name, value in fps.items()]
    data = pd.DataFrame(rows, columns=["Tracker", "fps", "precise's rate over this"])
    return ResultTable("Speed of SAM 2.1", data, {"fps": ".2f"}, default_format=".1f")


def compare_with_transformers(weights: str, sequence: Sequence, size: int) -> tuple[float, float, float]:
    """Returns the minimum IoU of the two models' masks, and the mean and maximum difference of their logits.

    Args:
        weights: A SAM 2.1, as a Hugging Face name or a directory.
        sequence: Its first `COMPARED_FRAME_COUNT` frames are used.
        size: The width and height that frames are resized to.
    """
    images, corners = _load_inputs(sequence, size)
    logits = _run_as_published(weights, images, corners)
    reference_logits = np.stack([logits for logits, _ in _run_transformers(weights, images, corners)])
    differences = np.abs(logits - reference_logits)
    return (
        min(map(_compute_mask_iou, logits > 0, reference_logits > 0)),
        differences.mean(),
        differences.max(),
    )


def _run_as_published(weights: str, images: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Returns each frame's logits from this package's SAM, with SAM's own mask choice and memory policy."""
    architecture, variables = builder.load_checkpoint(weights)

    def round_to_bfloat16(entry: memory.MemoryEntry) -> memory.MemoryEntry:
        # transformers stores its memories in bfloat16, whatever dtype it computes in.
        return entry._replace(cells=jax.lax.reduce_precision(entry.cells, 8, 7))

    @jax.jit
    def init(variables: VariableDict, image: jax.Array) -> tuple[memory.MemoryBank, jax.Array]:
        sam = Sam(architecture).bind(variables)
        features = sam.encode_image(image)
        masks = sam.decode_with_prompt(features, jnp.asarray((corners + 0.5) / len(image)), CORNER_LABELS)
        # As published, the best alternative replaces a first mask whose stability score is low.
        is_stable = (masks.logits[0] > 0.05).sum() >= 0.98 * (masks.logits[0] > -0.05).sum()
        logits = masks.logits[jnp.where(is_stable, 0, 1 + masks.predicted_iou[1:].argmax())]
        entry = sam.encode_memory(features, logits, masks.tokens[0], True)
        return memory.init_bank(round_to_bfloat16(entry), MAX_MEMORIES), logits

    @jax.jit
    def step(
        variables: VariableDict, bank: memory.MemoryBank, image: jax.Array
    ) -> tuple[memory.MemoryBank, jax.Array]:
        sam = Sam(architecture).bind(variables)
        features = sam.encode_image(image)
        masks = sam.decode_with_memory(features, bank)
        best = 1 + masks.predicted_iou[1:].argmax()
        entry = sam.encode_memory(features, masks.logits[best], masks.tokens[best])
        return memory.add_entry(bank, round_to_bfloat16(entry), 1), masks.logits[best]

    results = itertools.accumulate(
        images[1:],
        lambda result, image: step(variables, result[0], image),
        initial=init(variables, images[0]),
    )
    return np.stack([logits for _, logits in results])


def _run_transformers(
    weights: str, images: np.ndarray, corners: np.ndarray
) -> list[tuple[np.ndarray, float]]:
    """Returns each frame's logits from transformers' SAM 2.1 in float32, with the seconds that they took."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise InputError(
            "this needs PyTorch and transformers: pip install 'deeptrackjax[reference]'"
        ) from error

    size, directory = images.shape[1], hub.find_file(weights).parent
    config = transformers.Sam2VideoConfig.from_pretrained(directory)
    config.image_size = config.prompt_encoder_config.image_size = size
    config.memory_attention_rope_feat_sizes = [size // 16] * 2
    config.vision_config.backbone_config.image_size = [size] * 2
    config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
    model = transformers.Sam2VideoModel.from_pretrained(directory, config=config).eval()

    stream = transformers.Sam2VideoInferenceSession(video_height=size, video_width=size, dtype=torch.float32)
    labels = torch.tensor([[[label.value for label in CORNER_LABELS]]])
    prompt = {"point_coords": torch.tensor(corners)[None, None], "point_labels": labels}
    stream.add_point_inputs(stream.obj_id_to_idx(1), 0, prompt)
    stream.obj_with_new_inputs = [1]
    frames = [torch.tensor((image - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1) for image in images]
    with torch.inference_mode():
        return list(
            timing.time_iterations(model(stream, frame=frame).pred_masks[0, 0].numpy() for frame in frames)
        )


def _get_input_sizes(spec: TrackerSpec) -> tuple[int, int]:
    return spec.config.crop_size, PUBLISHED_INPUT_SIZE


def _load_inputs(sequence: Sequence, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first frames as `[n, size, size, 3]` in [0, 1], and the first box's two corners in them."""
    frames = itertools.islice(sequence.read_frames(), COMPARED_FRAME_COUNT)
    images = [Image.fromarray(frame).convert("RGB") for frame in frames]
    top_left, box_size = (sequence.ground_truth[0] - sequence.origin).reshape(2, 2)
    corners = np.array([top_left, top_left + box_size]) / images[0].size * size
    return np.array([image.resize((size, size)) for image in images], np.float32) / 255, corners.astype(
        np.float32
    )


def _compute_mask_iou(mask: np.ndarray, other_mask: np.ndarray) -> float:
    """Returns DAVIS's J, which is 1 for two empty masks."""
    union = (mask | other_mask).sum()
    return (mask & other_mask).sum() / union if union else 1.0
