"""The box head's loss, optimizer and training."""

import functools
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from deeptrackjax.core import boxes, hashing
from deeptrackjax.core.backend import disable_x64
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import datasets, hub, tensors
from deeptrackjax.pretraining import training_loop
from deeptrackjax.pretraining.box_head.crop_dataset import CropDataset, build_crop_dataset
from deeptrackjax.pretraining.box_head.triplets import Triplet, sample_triplet
from deeptrackjax.pretraining.curves import Curves
from deeptrackjax.pretraining.recipes import CHECKPOINT_SECONDS, BoxHeadConfig
from deeptrackjax.pretraining.training_loop import Checkpoint, Metrics, TrainState
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dcf import box_head, mobilenet
from deeptrackjax.trackers.dcf.box_head import Params, Prediction

CHECKPOINT_KIND = "a box head's checkpoint"
VALIDATION_BATCH_COUNT = 20
WARMUP_FRACTION = 0.04
# For `train_step`. XLA fails to tile some of its products as Triton kernels, so a GPU uses cuBLAS.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
LATE_LAYER_PATTERN = r"(1\.1|[2-9]\.\d)\.(expand|squeeze|excite|project)"


def pretrain_box_head(
    data_path: Path,
    output_path: Path,
    config: BoxHeadConfig,
    weights_path: str | Path | None = None,
    backbone_source: str | None = None,
    command: str | None = None,
    curves: Curves | None = None,
) -> dict[str, float]:
    """Trains a box head and writes its weights file. Resumes from a checkpoint beside that file.

    Args:
        data_path: A tracking dataset that `datasets.find_sequences` reads.
        output_path: The weights file to write.
        config: The settings.
        weights_path: The head to fine-tune. The default is the bundled one.
        backbone_source: timm's MobileNetV3-Small, as `hub.read_tensors` takes it, to train a new head on.
        command: The command line to record in the file.
        curves: Gets the training loss and IoU.

    Returns:
        The held-out IoUs of `train_box_head`.
    """
    if weights_path and backbone_source:
        raise InputError("give --weights or --imagenet as the initial weights, not both")
    sequences = datasets.find_sequences(data_path)
    provenance = training_loop.make_provenance(config, command)
    if backbone_source:
        params = init_from_backbone(backbone_source, config.seed)
    else:
        weights_path = Path(weights_path or weight_files.BOX_HEAD_PATH)
        provenance["start"] = tensors.read_metadata(weights_path, weight_files.BOX_HEAD_KIND)
        params = weight_files.load_box_head(weights_path)
    checkpoint_path = training_loop.get_checkpoint_path(output_path)
    params, ious = train_box_head(sequences, config, params, checkpoint_path, curves, show_progress=True)
    weight_files.save_box_head(
        output_path, params, provenance | {"sequences": len(sequences), "held_out": ious}
    )
    checkpoint_path.unlink(missing_ok=True)
    return ious


@disable_x64
def train_box_head(
    sequences: list[datasets.Sequence],
    config: BoxHeadConfig,
    initial_params: Params,
    checkpoint_path: Path | None = None,
    curves: Curves | None = None,
    show_progress: bool = False,
) -> tuple[Params, dict[str, float]]:
    """Trains a box head on triplets that are sampled from annotated sequences.

    Args:
        sequences: The dataset, including the sequences to hold out.
        config: The settings.
        initial_params: The weights before training.
        checkpoint_path: The checkpoint to write, and to resume from if it exists.
        curves: Gets the training loss and IoU.
        show_progress: Whether to show a progress bar.

    Returns:
        The weights and, if any sequences are held out, the mean IoU on them `before` and `after` training.
    """
    shuffled = [sequences[index] for index in np.random.default_rng(config.seed).permutation(len(sequences))]
    held_out_count = min(round(config.held_out * len(sequences)), len(sequences) - 1)
    dataset = build_crop_dataset(shuffled[held_out_count:], config.frames, config.seed)
    held_out_dataset = None
    if held_out_count:
        held_out_dataset = build_crop_dataset(shuffled[:held_out_count], config.frames, config.seed)
    checkpoint = None
    if checkpoint_path:
        identity = {
            "config": config.as_dict(),
            "data_sha256": hashing.hash_pytree(dataset.boxes),
            "initial_weights_sha256": hashing.hash_pytree(initial_params),
        }
        checkpoint = Checkpoint(checkpoint_path, CHECKPOINT_KIND, identity, CHECKPOINT_SECONDS)
    optimizer, key = build_optimizer(config, initial_params), jax.random.key(config.seed)
    update = jax.jit(functools.partial(train_step, config, optimizer), compiler_options=COMPILER_OPTIONS)

    def step(state: TrainState, index: int) -> tuple[TrainState, Metrics]:
        batch = sample_batch(config.batch_size, config.real_share, jax.random.fold_in(key, index), dataset)
        state, loss, iou = update(state, batch, _compute_learning_rate(config, index))
        return state, {"loss": loss, "iou": iou}

    def compute_held_out_iou(state: TrainState) -> float:
        keys = jax.random.split(key, VALIDATION_BATCH_COUNT)
        batches = (sample_batch(config.batch_size, 1.0, batch_key, held_out_dataset) for batch_key in keys)
        # Reusing the training step, with a learning rate of 0, avoids compiling a second program.
        return float(np.mean([update(state, batch, 0.0)[2] for batch in batches]))

    initial_state = TrainState(initial_params, jax.jit(optimizer.init)(initial_params))
    state = training_loop.run_training(
        step,
        initial_state,
        range(config.steps),
        name="box head",
        checkpoint=checkpoint,
        curves=curves,
        log_interval=training_loop.LOG_INTERVAL,
        show_progress=show_progress,
    )
    ious = {}
    if held_out_count:
        ious = {"before": compute_held_out_iou(initial_state), "after": compute_held_out_iou(state)}
    return jax.device_get(state.params), ious


def init_from_backbone(source: str, seed: int) -> Params:
    """Returns a head with timm's backbone weights from `source`, and random weights from `seed` elsewhere."""
    state_dict = hub.read_tensors(source)
    try:
        backbone = mobilenet.convert_torch_weights(state_dict)
    except (KeyError, ValueError):
        backbone = {}
    bundled = weight_files.load_box_head(weight_files.BOX_HEAD_PATH)["backbone"]
    if jax.tree.map(np.shape, backbone) != jax.tree.map(np.shape, bundled):
        raise InputError(f"{source} is not timm's mobilenetv3_small_100, the backbone of the box head")
    key = jax.random.key(seed, impl="unsafe_rbg")  # This generator compiles in half the time of the default.
    return jax.device_get(jax.jit(box_head.init_params)(key)) | {"backbone": backbone}


def build_optimizer(config: BoxHeadConfig, initial_params: Params) -> optax.GradientTransformation:
    """Returns Muon for the matrices outside the backbone and Adam for the rest, at a learning rate of 1.

    With batch normalization folded in, the backbone's channels differ widely in magnitude. Each channel's
    update is therefore scaled by `config.backbone_rate` times its RMS in `initial_params`.
    """

    def compute_channel_scales(weights: Array) -> np.ndarray:
        squares = np.square(weights).reshape(-1, weights.shape[-1])
        return config.backbone_rate * (np.sqrt(squares.mean(axis=0)) + (weights.ndim == 1))

    scales = jax.tree.map(lambda _: 1.0, initial_params)
    scales["backbone"] = jax.tree.map(compute_channel_scales, initial_params["backbone"])
    uses_muon = jax.tree.map_with_path(
        lambda path, x: x.ndim == 2 and path[0].key != "backbone", initial_params
    )
    muon = optax.contrib.muon(1.0, beta=0.9, weight_decay=config.weight_decay, consistent_rms=0.2)
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition({True: muon, False: optax.adam(1.0, b2=0.98)}, uses_muon),
        optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales)),
    )


@functools.partial(jax.jit, static_argnums=0)
def sample_batch(batch_size: int, real_probability: float, key: Array, dataset: CropDataset) -> Triplet:
    """Returns `batch_size` stacked results of `sample_triplet`, which takes the other arguments."""
    sample = functools.partial(sample_triplet, dataset=dataset, real_probability=real_probability)
    # Without vectorization, a CPU keeps each triplet in its cache and skips the layers that are not drawn.
    return jax.lax.map(
        sample, jax.random.split(key, batch_size), batch_size=None if _is_cpu() else batch_size
    )


def train_step(
    config: BoxHeadConfig,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Triplet,
    learning_rate: Array,
) -> tuple[TrainState, Float[Array, ""], Float[Array, ""]]:
    """Returns `state` after one update on `batch`, the loss, and the mean IoU over the present targets.

    `optimizer` is that of `build_optimizer(config, ...)`. Its updates are multiplied by `learning_rate`.
    """

    def microbatch_loss(params: Params, microbatch: Triplet) -> tuple[Array, Array]:
        losses, ious = jax.vmap(box_head_loss)(_predict_boxes(config, params, microbatch.crops), microbatch)
        return losses.sum() / config.batch_size, ious.sum()

    def accumulate_gradients(total: Params, microbatch: Triplet) -> tuple[Params, Array]:
        loss_and_iou_sum, gradients = jax.value_and_grad(microbatch_loss, has_aux=True)(
            state.params, microbatch
        )
        return optax.tree.add(total, gradients), jnp.stack(loss_and_iou_sum)

    # Small microbatches fit in a CPU's cache, which halves the time.
    microbatch_size = math.gcd(config.batch_size, 4) if _is_cpu() else config.batch_size
    microbatches = jax.tree.map(lambda field: field.reshape(-1, microbatch_size, *field.shape[1:]), batch)
    gradients, sums = jax.lax.scan(accumulate_gradients, optax.tree.zeros_like(state.params), microbatches)
    loss, iou_sum = sums.sum(axis=0)
    mean_iou = iou_sum / jnp.maximum(batch.is_present.sum(), 1)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params)
    params = optax.tree.add_scale(state.params, learning_rate, updates)
    return TrainState(params, optimizer_state), loss, mean_iou


def box_head_loss(prediction: Prediction, triplet: Triplet) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the loss of `prediction` for one `triplet`, and the IoU of the predicted box.

    The loss sums the edges' L1 error and 1 - IoU, the cross-entropy of the predicted IoU, and auxiliary
    losses per cell. If the target is absent, the labels are the crop's own box and an IoU of 0.
    """
    is_present = triplet.is_present
    edges = jnp.where(is_present, triplet.edges, box_head.REFERENCE_BOX)
    size = jnp.tile(edges[2:] - edges[:2], 2)
    iou = boxes.overlap(box_head.edges_to_box(prediction.edges), box_head.edges_to_box(edges))
    l1_error = (jnp.abs(prediction.edges - edges) / size).mean()
    box_loss = jnp.where(is_present, 1, 0.05) * (2 * l1_error + 1 - iou)
    iou = jax.lax.stop_gradient(iou * is_present)
    quality_loss = optax.sigmoid_binary_cross_entropy(prediction.iou_logit, iou)

    cell_count = len(triplet.mask)
    centers = box_head.get_cell_centers(cell_count).reshape(-1, 2)
    edge_distances = jnp.c_[centers - edges[:2], edges[2:] - centers]  # Positive inside the box.
    box_mask = (
        jnp.clip(edge_distances * cell_count / box_head.CONTEXT_FACTOR + 0.5, 0, 1).prod(axis=-1) * is_present
    )
    # A cell's proposal is weighted toward the edges that are near it.
    weights = box_mask[:, None] * jnp.exp(-3 * jnp.abs(edge_distances) / size)
    proposal_loss = (weights * jnp.abs(prediction.proposals - edges) / size).sum() / (weights.sum() + 1)
    target_mask = triplet.mask.ravel() * is_present
    mask_loss = optax.sigmoid_binary_cross_entropy(prediction.in_box, box_mask).mean()
    mask_loss += (
        triplet.is_synthetic * optax.sigmoid_binary_cross_entropy(prediction.on_target, target_mask).mean()
    )
    return box_loss + 0.5 * quality_loss + 2 * proposal_loss + mask_loss, iou


def _compute_learning_rate(config: BoxHeadConfig, step_index: int) -> float:
    """Returns the rate at `step_index`, for a linear warmup to `config.rate` and a linear decay to 0."""
    fraction = (step_index + 0.5) / config.steps
    return config.rate * min(fraction / WARMUP_FRACTION, (1 - fraction) / (1 - WARMUP_FRACTION))


def _predict_boxes(config: BoxHeadConfig, params: Params, crops: Array) -> Prediction:
    """Applies the head with `params` to a batch of triplets' `crops`.

    If `config.backbone` is "late", gradients reach only the backbone's late dense layers, and only through
    the search crop.
    """
    dtype = jnp.float32 if _is_cpu() else jnp.bfloat16  # Most CPUs only emulate bfloat16.
    if config.backbone == "all":
        features = box_head.extract_features(params, crops, dtype)
        return box_head.locate_target(params, features[:, 2], features[:, :2])
    frozen = jax.lax.stop_gradient(params["backbone"])
    late = {
        name: layer for name, layer in params["backbone"].items() if re.fullmatch(LATE_LAYER_PATTERN, name)
    }
    templates = box_head.extract_features(params | {"backbone": frozen}, crops[:, :2], dtype)
    features = box_head.extract_features(params | {"backbone": frozen | late}, crops[:, 2], dtype)
    return box_head.locate_target(params, features, templates)


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"
