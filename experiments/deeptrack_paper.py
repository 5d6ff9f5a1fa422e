"""The sequences and reported scores of Li, Li and Porikli (BMVC 2014), and the runs that reproduce them."""

from deeptrackjax.evaluation.variants import Run
from deeptrackjax.trackers.deeptrack.config import PRESETS
from experiments.common.paper_tables import Metric, make_reported_scores

SEED_COUNT = 5
METRICS = [Metric("precision15", ".2f"), Metric("success50", ".2f")]

DEEPTRACK = Run("deeptrack", "deeptrack")
CLASS_SPECIFIC = Run("deeptrack-face", "deeptrack-face")
# Its learning rate is the best of 0.03, 0.07, 0.15 and 0.3.
ORDINARY_SGD = Run(
    "deeptrack-ordinary-sgd", "deeptrack", settings={"coordinate_descent": False, "rate": 0.07}
)

# Scoring from shared feature maps gives nearly the same scores as the preset's, and is many times faster.
PAPER_SETTINGS = PRESETS["paper"] | {"scoring": "shared"}
PAPER = Run("deeptrack-paper", "deeptrack", settings=PAPER_SETTINGS)
PAPER_CLASS_SPECIFIC = Run("deeptrack-face-paper", "deeptrack-face", settings=PAPER_SETTINGS)
PAPER_ORDINARY_SGD = Run(
    "deeptrack-ordinary-sgd-paper", "deeptrack", settings=PAPER_SETTINGS | {"coordinate_descent": False}
)

# The settings of the sampler of training patches, and those that are tuned relative to it.
SAMPLER_SETTING_NAMES = ("focus", "training_sigma", "minimal_loss", "add_error", "motion_sigma")
PAPER_FOCUSED = Run(  # The paper's method with the default sampler.
    "deeptrack-paper-focused",
    "deeptrack",
    settings={name: value for name, value in PAPER_SETTINGS.items() if name not in SAMPLER_SETTING_NAMES}
    | {"rate": 0.5, "scale_sigma": 0.006},
)

# fmt: off
SEQUENCES = (
    "David", "Jumping", "David2", "Trellis", "Fish", "Car4", "CarDark", "Singer2",
    "Skating1", "Shaking", "FaceOcc2", "FaceOcc1", "Singer1", "Deer", "Dudek", "Sylvester",
)
FACE_SEQUENCES = ("David", "Jumping", "David2", "Trellis", "Shaking", "FaceOcc2", "FaceOcc1", "Dudek")

TABLE_1 = make_reported_scores(SEQUENCES, {
    "DeepTrack": [
        (0.98, 0.95), (1.00, 0.99), (1.00, 0.97), (0.99, 0.97),
        (0.99, 1.00), (0.97, 0.79), (1.00, 1.00), (0.80, 0.91),
        (0.60, 0.46), (0.39, 0.42), (0.89, 0.79), (0.50, 0.97),
        (0.76, 0.92), (0.98, 1.00), (0.43, 0.77), (0.91, 0.90),
    ],
    "TLD": [
        (1.00, 0.97), (0.98, 0.85), (1.00, 0.95), (0.48, 0.47),
        (0.98, 0.96), (0.86, 0.79), (0.61, 0.53), (0.04, 0.10),
        (0.26, 0.23), (0.33, 0.40), (0.69, 0.83), (0.04, 0.83),
        (0.98, 0.99), (0.73, 0.73), (0.50, 0.84), (0.94, 0.93),
    ],
    "CXT": [
        (1.00, 0.83), (0.86, 0.29), (1.00, 1.00), (0.88, 0.81),
        (1.00, 1.00), (0.30, 0.30), (0.71, 0.69), (0.05, 0.04),
        (0.20, 0.12), (0.05, 0.11), (0.98, 0.95), (0.19, 0.77),
        (0.80, 0.32), (0.94, 0.92), (0.73, 0.92), (0.76, 0.75),
    ],
    "ASLA": [
        (1.00, 0.96), (0.29, 0.17), (1.00, 0.95), (0.86, 0.86),
        (1.00, 1.00), (1.00, 1.00), (1.00, 1.00), (0.03, 0.04),
        (0.76, 0.69), (0.25, 0.38), (0.67, 0.81), (0.13, 0.31),
        (1.00, 1.00), (0.03, 0.03), (0.61, 0.90), (0.78, 0.75),
    ],
    "Struck": [
        (0.32, 0.24), (1.00, 0.80), (1.00, 1.00), (0.83, 0.78),
        (1.00, 1.00), (0.97, 0.40), (1.00, 1.00), (0.03, 0.04),
        (0.29, 0.37), (0.08, 0.17), (0.99, 1.00), (0.24, 1.00),
        (0.56, 0.30), (1.00, 1.00), (0.78, 0.98), (0.93, 0.93),
    ],
    "SCM": [
        (1.00, 0.91), (0.14, 0.12), (1.00, 0.91), (0.86, 0.85),
        (0.84, 0.86), (0.97, 0.97), (1.00, 1.00), (0.11, 0.16),
        (0.72, 0.42), (0.70, 0.90), (0.74, 0.87), (0.65, 1.00),
        (1.00, 1.00), (0.03, 0.03), (0.80, 0.98), (0.89, 0.89),
    ],
    "Frag": [
        (0.13, 0.12), (0.96, 0.85), (0.31, 0.30), (0.35, 0.36),
        (0.52, 0.55), (0.18, 0.21), (0.39, 0.25), (0.16, 0.20),
        (0.14, 0.12), (0.07, 0.07), (0.54, 0.75), (0.83, 1.00),
        (0.23, 0.22), (0.18, 0.21), (0.48, 0.59), (0.68, 0.68),
    ],
    "CPF": [
        (0.11, 0.03), (0.14, 0.11), (1.00, 0.46), (0.22, 0.17),
        (0.09, 0.10), (0.03, 0.02), (0.11, 0.02), (0.08, 0.14),
        (0.20, 0.19), (0.14, 0.12), (0.29, 0.35), (0.18, 0.52),
        (0.94, 0.32), (0.04, 0.04), (0.45, 0.69), (0.79, 0.71),
    ],
    "IVT": [
        (0.95, 0.79), (0.18, 0.10), (1.00, 0.93), (0.32, 0.31),
        (1.00, 1.00), (1.00, 1.00), (0.77, 0.70), (0.04, 0.04),
        (0.08, 0.07), (0.01, 0.01), (0.91, 0.91), (0.34, 0.98),
        (0.81, 0.48), (0.03, 0.03), (0.84, 0.97), (0.68, 0.68),
    ],
    "MIL": [
        (0.42, 0.23), (0.76, 0.48), (0.69, 0.32), (0.17, 0.24),
        (0.34, 0.39), (0.35, 0.28), (0.27, 0.18), (0.18, 0.48),
        (0.12, 0.10), (0.18, 0.23), (0.55, 0.94), (0.15, 0.76),
        (0.33, 0.28), (0.08, 0.13), (0.57, 0.86), (0.54, 0.55),
    ],
})
TABLE_2 = make_reported_scores(FACE_SEQUENCES, {
    "DeepTrack": [
        (0.98, 0.95), (1.00, 0.99), (1.00, 0.97), (0.99, 0.97),
        (0.39, 0.42), (0.89, 0.79), (0.50, 0.97), (0.43, 0.77),
    ],
    "Class-specific": [
        (1.00, 0.98), (0.99, 0.78), (1.00, 0.73), (1.00, 1.00),
        (0.60, 0.65), (0.84, 0.92), (0.56, 0.94), (0.73, 0.95),
    ],
    "Ordinary SGD": [
        (0.52, 0.50), (0.76, 0.68), (0.97, 0.72), (0.65, 0.62),
        (0.04, 0.05), (0.80, 0.81), (0.20, 0.95), (0.30, 0.68),
    ],
})
# fmt: on
