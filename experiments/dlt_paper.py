"""The sequences and reported scores of Wang and Yeung (NIPS 2013), and the runs that reproduce them."""

from math import nan

from deeptrackjax.evaluation.variants import Run
from deeptrackjax.trackers.dlt.config import PRESETS
from experiments.common.paper_tables import Metric, make_reported_scores

METRICS = [Metric("success50", ".1f", scale=100), Metric("centre_error", ".1f", best="min")]

# These are OTB's names. The paper calls CarDark car11, David davidin and Deer animal.
COMPARABLE_SEQUENCES = ("Car4", "CarDark", "David", "Deer", "Shaking", "Singer1", "Bird2")
# The paper scored the last three against ground truth that differs from OTB's.
SEQUENCES = (*COMPARABLE_SEQUENCES, "Trellis", "Woman", "Surfer")

# The paper chose each sequence's motion model by a grid search. These values are from its authors' first
# release, except for David's scale and Shaking's translation, which change too fast for those values.
MOTION = {"motion_units": "pixels", "translation_sigma": 4.0, "scale_sigma": 0.005, "aspect_sigma": 0.001}
MOTION_BY_SEQUENCE = {
    "Car4": {"scale_sigma": 0.02},
    "David": {"scale_sigma": 0.015},
    "Deer": {"translation_sigma": 12.0},
    "Shaking": {"translation_sigma": 8.0},
    "Singer1": {"scale_sigma": 0.01},
    "Surfer": {"translation_sigma": 8.0, "scale_sigma": 0.01},
}

DLT = Run("dlt", "dlt")
PER_SEQUENCE = Run(
    "dlt-per-sequence", "dlt", settings=MOTION | {"leap": 3.0}, per_sequence=MOTION_BY_SEQUENCE
)
PAPER = Run("dlt-paper", "dlt", settings=PRESETS["paper"] | MOTION, per_sequence=MOTION_BY_SEQUENCE)

# fmt: off
TABLE_1 = make_reported_scores(SEQUENCES, {
    "DLT": [
        (100, 6.0), (100, 1.2), (66.1, 7.1), (87.3, 10.2), (88.4, 11.5),
        (100, 3.3), (65.9, 16.8), (93.6, 3.3), (67.1, 9.4), (86.5, 4.6),
    ],
    "MTT": [
        (100, 3.4), (100, 1.3), (68.6, 7.8), (88.7, 11.1), (12.3, 28.1),
        (35.6, 34.0), (9.2, 92.8), (66.3, 33.7), (19.8, 257.8), (83.8, 6.9),
    ],
    "CT": [
        (24.7, 95.4), (70.7, 6.0), (25.3, 15.3), (85.9, 10.8), (92.3, 10.9),
        (10.3, 16.8), (58.2, 19.7), (23.0, 80.4), (16.0, 109.6), (13.5, 18.7),
    ],
    "VTD": [
        (35.2, 41.5), (65.6, 23.9), (49.4, 27.1), (91.5, 10.8), (99.2, 5.2),
        (99.4, 3.4), (13.3, 151.1), (30.1, 81.3), (17.1, 133.6), (90.5, 5.5),
    ],
    "MIL": [
        (24.7, 81.8), (68.4, 19.3), (17.7, 13.1), (63.4, 16.1), (26.0, 28.6),
        (10.3, 26.0), (69.4, 16.3), (25.9, 71.7), (12.2, 123.7), (44.6, 14.7),
    ],
    "L1T": [
        (30.8, 16.8), (100, 1.3), (27.3, 17.5), (85.9, 10.4), (0.5, 90.8),
        (100, 3.7), (45.9, 57.5), (62.1, 37.6), (21.1, 138.2), (75.7, 9.5),
    ],
    "TLD": [
        (0.2, nan), (29.8, nan), (44.4, nan), (63.4, nan), (15.6, nan),
        (53.6, nan), (31.6, nan), (48.9, nan), (5.8, nan), (40.5, nan),
    ],
    "IVT": [
        (100, 4.2), (100, 3.2), (92.0, 3.9), (81.7, 10.8), (1.1, 138.4),
        (96.3, 7.9), (10.2, 104.1), (44.3, 44.7), (21.5, 111.2), (90.5, 5.9),
    ],
})
TABLE_2 = make_reported_scores(SEQUENCES, {
    "DLT": [(fps,) for fps in (15.27, 16.04, 13.20, 10.93, 12.72, 15.18, 14.36, 17.30, 20.92, 14.17)],
})
# fmt: on
