"""The figures of an inspection. A function returns None if the tracker lacks the diagnostics for it."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from jaxtyping import Array
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from deeptrackjax.core import candidates
from deeptrackjax.core.backend import disable_x64
from deeptrackjax.core.candidates import Candidates
from deeptrackjax.core.losses import SCORE_RANGE, Loss
from deeptrackjax.evaluation import plots
from deeptrackjax.evaluation.inspection.history import History, compute_iou_bins

BLUE, ORANGE, GREEN, RED = plots.COLORS[:4]
FIGURE_WIDTH = 10  # In inches.
MAX_SCATTER_POINTS = 8000
MAX_PROTOTYPES = 50
PROTOTYPES_PER_ROW = 10
MAX_LINEAR_AXIS_RATIO = 30  # Training losses that span a larger ratio get a logarithmic axis.
# The grid on which a loss function is drawn.
SCORE_GRID = np.linspace(-1.5 * SCORE_RANGE, 1.5 * SCORE_RANGE, 49, dtype=np.float32)
IOU_GRID = np.linspace(0, 1, 21, dtype=np.float32)
LOSS_CURVE_STRIDE = 4  # Along `IOU_GRID`.


def draw_timeline(history: History) -> Figure:
    """Draws each frame's confidence and IoU, and marks the frames that trained or were reported as lost."""
    figure, frames = _make_figure(2.8), history.get_column("frame")
    axes = figure.subplots()
    axes.plot(frames, history.get_column("confidence"), color=BLUE, linewidth=1, label="confidence")
    if np.isfinite(iou := history.get_column("overlap")).any():
        axes.plot(frames, iou, color=ORANGE, linewidth=2, label="overlap with the ground truth")
    training = history.last_info and history.last_info.training
    if training and training.update_threshold is not None:
        _draw_threshold(axes, float(training.update_threshold), "update threshold")
    _mark_trained_frames(axes, history)
    if (lost := history.get_column("lost")).any():
        axes.fill_between(frames, 0, 1, lost, step="mid", color=RED, alpha=0.25, linewidth=0.5, label="lost")
    axes.set(ylim=(-0.08, 1.04))
    _set_frame_axis(axes, history)
    _add_legend(axes)
    return figure


def draw_scores(history: History) -> Figure | None:
    """Draws the sampled candidates' scores against their IoU, with percentiles for each IoU bin."""
    if not any(map(len, history.candidate_samples)):
        return None
    iou, scores = np.vstack(history.candidate_samples).T
    bins = compute_iou_bins(iou)
    bin_masks = [bins == index for index in np.unique(bins)]
    bin_means = [iou[mask].mean() for mask in bin_masks]
    low, median, high = np.array([np.percentile(scores[mask], [10, 50, 90]) for mask in bin_masks]).T
    figure, sample = _make_figure(3.6), np.random.default_rng(0).permutation(len(iou))[:MAX_SCATTER_POINTS]
    axes = figure.subplots()
    axes.plot(iou[sample], scores[sample], ".", color="gray", markersize=2, alpha=0.4, label="candidates")
    axes.fill_between(bin_means, low, high, color=BLUE, alpha=0.2, linewidth=0, label="10% to 90%")
    axes.plot(bin_means, median, color=BLUE, linewidth=2, label="median")
    reference = "ground truth" if np.isfinite(history.get_column("overlap")).any() else "tracker's box"
    axes.set(xlabel=f"Overlap with the {reference}", ylabel="Score", xlim=(-0.01, 1.01))
    _add_legend(axes)
    return figure


def draw_training_losses(history: History) -> Figure | None:
    """Draws the loss of every training step, over the run and by the step's index within its frame."""
    curves = {frame: losses for frame, losses in history.training_losses.items() if len(losses)}
    if not curves:
        return None
    frames, steps = np.array(list(curves)), np.arange(max(map(len, curves.values())))
    padded_losses = np.full((len(frames), len(steps) + 1), np.nan)  # A NaN ends each frame's line.
    for row, losses in zip(padded_losses, curves.values(), strict=True):
        row[: len(losses)] = losses
    figure = _make_figure(3.2)
    run_axes, step_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    x = frames[:, None] + np.linspace(0, 1, len(steps) + 1)
    run_axes.plot(x.ravel(), padded_losses.ravel(), color=BLUE, linewidth=0.8, label="steps of a frame")
    run_axes.plot(frames, padded_losses[:, 0], ".", color=ORANGE, markersize=4, label="initial loss")
    # Only hard frames take many steps, so the median would rise unless the others kept their final loss.
    trained_curves = [losses for losses in curves.values() if len(losses) > 1] or list(curves.values())
    extended_curves = [losses[np.minimum(steps, len(losses) - 1)] for losses in trained_curves]
    low, median, high = np.percentile(extended_curves, [10, 50, 90], axis=0)
    step_axes.fill_between(steps, low, high, color=BLUE, alpha=0.2, linewidth=0, label="10% to 90%")
    step_axes.plot(steps, median, ".-", color=BLUE, label="median")
    step_axes.set(xlabel="Step within the frame")
    step_axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    if (training := history.last_info and history.last_info.training) and training.stop_threshold:
        _draw_threshold(run_axes, float(training.stop_threshold), "stop threshold")
    run_axes.set(ylabel="Training loss")
    if 0 < MAX_LINEAR_AXIS_RATIO * np.nanmin(padded_losses) < np.nanmax(padded_losses):
        run_axes.set_yscale("log")
        # The default tick labels are mathtext, which `use_plot_style` would print verbatim.
        run_axes.yaxis.set_major_formatter("{x:g}")
        run_axes.yaxis.set_minor_formatter("")
    _set_frame_axis(run_axes, history)
    _add_legend(run_axes)
    _add_legend(step_axes)
    return figure


def draw_particles(history: History) -> Figure | None:
    """Draws the effective particle count and the particles' standard deviation, with the trained frames."""
    if history.last_info is None or history.last_info.weights is None:
        return None
    figure = _make_figure(3.6)
    count_axes, std_axes = figure.subplots(2, 1, sharex=True)
    for axes, column, label in (
        (count_axes, "effective_particles", f"Effective, of {len(history.last_info.weights)}"),
        (std_axes, "spread", "Spread (px)"),
    ):
        axes.plot(history.get_column("frame"), history.get_column(column), color=BLUE, linewidth=1)
        axes.set(ylabel=label)
        axes.set_ylim(bottom=-0.1 * axes.get_ylim()[1])
        _mark_trained_frames(axes, history)
    _set_frame_axis(std_axes, history)
    _add_legend(count_axes)
    return figure


def draw_pool(history: History) -> Figure | None:
    """Draws each slot's rank on each frame, the selected slot, and the slots where models were added."""
    if not history.pool_records:
        return None
    frames, ranks, _, selected, stored, added = map(np.array, zip(*history.pool_records, strict=True))
    slot_count = np.flatnonzero(np.isfinite(ranks).any(axis=0)).max(initial=0) + 1
    figure = _make_figure(np.clip(1.5 + 0.12 * slot_count, 2.2, 5))
    axes = figure.subplots()
    edges = np.append(frames, frames[-1] + 1) - 0.5, np.arange(slot_count + 1) - 0.5
    mesh = axes.pcolorfast(*edges, ranks.T[:slot_count], cmap="YlGn", vmin=0)
    figure.colorbar(mesh, label="Rank", pad=0.01)
    axes.plot(frames, selected, "ko", ms=3, mfc="white", mew=0.6, label="selected")
    axes.plot(frames[added], stored[added], "k>", ms=6, mfc=ORANGE, mew=0.6, label="added")
    axes.set(ylabel="Slot")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    _set_frame_axis(axes, history)
    _add_legend(axes)
    return figure


def draw_prototypes(history: History) -> Figure | None:
    """Draws prototypes stored at evenly spaced frames, and those of the top-ranked slots at the end."""
    if history.last_info is None or (pool := history.last_info.pool) is None:
        return None
    records, ranks = history.pool_records, np.asarray(pool.ranks)
    indices = np.unique(np.linspace(0, len(records) - 1, PROTOTYPES_PER_ROW).astype(int))
    top_slots = np.sort(np.argsort(-ranks)[: min(np.isfinite(ranks).sum(), MAX_PROTOTYPES)]).tolist()
    stored_frames, first_frame = {record.stored: record.frame for record in records}, history.records[0].frame
    groups: dict[str, list[tuple[int, int, ArrayLike]]] = {
        "When stored": [(records[i].stored, records[i].frame, records[i].prototype) for i in indices],
        "The final pool": [
            (slot, stored_frames.get(slot, first_frame), pool.prototypes[slot]) for slot in top_slots
        ],
    }
    figure, y = Figure(), 0.0
    axes = figure.add_axes((0, 0, 1, 1))  # One for all images, because laying out fifty takes seconds.
    for title, tiles in groups.items():
        axes.text(0.05, y + 0.2, title, fontsize=10)
        y += 0.25
        for index, (slot, frame, pixels) in enumerate(tiles):
            x = index % PROTOTYPES_PER_ROW + 0.05
            y += 1.15 * (index % PROTOTYPES_PER_ROW == 0)
            axes.imshow(np.asarray(pixels, float), cmap="gray", extent=(x, x + 0.9, y - 0.05, y - 0.95))
            axes.text(x, y - 1, f"slot {slot}, frame {frame}", fontsize=6.5)
    axes.set(xlim=(0, PROTOTYPES_PER_ROW), ylim=(y, 0))
    axes.set_axis_off()
    figure.set_size_inches(FIGURE_WIDTH, y)
    return figure


@disable_x64
def evaluate_loss_on_grid(loss: Loss, candidate_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns one candidate's `loss`, and the gradient of the total loss in that candidate's score.

    Both are on `IOU_GRID` x `SCORE_GRID`. A loss may compare candidates, so this one is the first of
    `candidate_count`. The others' IoUs fall linearly from 1 to 0, and their scores from 4 to -4.
    """
    others = candidates.make_shifted_candidates(np.append(1, np.linspace(1, 0, candidate_count - 1)))

    def compute_total_loss(score: Array, candidate: Candidates) -> tuple[Array, Array]:
        batch = jax.tree.map(lambda rest, first: rest.at[0].set(first), others, candidate)
        values = candidates.apply(loss, (SCORE_RANGE * (2 * others.overlap - 1)).at[0].set(score), batch)
        return values.sum(), values[0]

    def map_over_scores(candidate: Candidates) -> tuple[Array, Array]:
        compute_gradient = jax.grad(compute_total_loss, has_aux=True)
        return jax.lax.map(lambda score: compute_gradient(score, candidate), jnp.asarray(SCORE_GRID))

    gradients, values = jax.lax.map(map_over_scores, candidates.make_shifted_candidates(IOU_GRID))
    return np.asarray(values), np.asarray(gradients)


def draw_loss(loss: Loss, candidate_count: int) -> Figure:
    """Draws `evaluate_loss_on_grid(loss, candidate_count)` as curves, and as a map of the gradient."""
    values, gradients = evaluate_loss_on_grid(loss, candidate_count)
    figure = _make_figure(3.6)
    value_axes, gradient_axes = figure.subplots(1, 2)
    for index, row in enumerate(range(0, len(IOU_GRID), LOSS_CURVE_STRIDE)):
        style = plots.get_line_style(index)
        value_axes.plot(SCORE_GRID, values[row], label=f"{IOU_GRID[row]:.1f}", markevery=(index, 8), **style)
    value_axes.legend(title="Overlap", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    value_axes.set(xlabel="Score", ylabel="Loss")
    # A percentile, so that an outlier such as a ranking loss's best candidate does not set the color range.
    magnitudes = np.abs(gradients[np.isfinite(gradients) & (gradients != 0)])
    limit = np.percentile(magnitudes, 85) if len(magnitudes) else 1
    colormap = matplotlib.colormaps["RdBu_r"].with_extremes(bad="black")
    mesh = gradient_axes.pcolormesh(SCORE_GRID, IOU_GRID, -gradients, cmap=colormap, vmin=-limit, vmax=limit)
    figure.colorbar(mesh, label="Negative gradient in the score", extend="both")
    # Arrows keep the sign readable in grayscale.
    scores, ious = np.meshgrid(SCORE_GRID[2::4], IOU_GRID[::2])
    for marker, sign in (">", -1), ("<", 1):
        mask = sign * gradients[::2, 2::4] > limit / 10
        gradient_axes.plot(scores[mask], ious[mask], marker, mfc="black", mec="white", mew=0.5, ms=5)
    gradient_axes.set(xlabel="Score", ylabel="Overlap")
    return figure


def _make_figure(height: float) -> Figure:
    return Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")


def _draw_threshold(axes: Axes, value: float, label: str) -> None:
    axes.axhline(value, color="black", linestyle=":", linewidth=1, label=label)


def _mark_trained_frames(axes: Axes, history: History) -> None:
    frames = history.get_column("frame")[history.get_column("trained")]
    y = np.full(len(frames), 0.03)  # As a fraction of the axes' height.
    axes.plot(frames, y, "|", color=GREEN, transform=axes.get_xaxis_transform(), label="trained")


def _set_frame_axis(axes: Axes, history: History) -> None:
    axes.set(xlabel="Frame", xlim=(history.records[0].frame - 0.5, history.records[-1].frame + 1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def _add_legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, borderaxespad=0)
