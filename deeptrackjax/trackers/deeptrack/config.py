"""DeepTrack's configuration. Section numbers refer to the paper; docs/deeptrack.md explains the defaults."""

import dataclasses
import re

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.settings import Outline, Settings, setting

MAX_SCORES_PER_FRAME = 2_000_000
MAX_CONTRAST_RADIUS = 100
GRADIENT_CUE = "gradient"
PAPER_CUES = ("contrast-3-1", "contrast-3-3", "contrast-5-5", GRADIENT_CUE)
_NO_DEVIATIONS: dict[str, object] = {
    **{"context": 1, "scoring": "boxes", "close_share": 0, "motion_prior": 0},
    **{"scale_gain": 1, "models_per_frame": 50, "fixed_steps": False, "focus": 0},
}
PRESETS: dict[str, dict[str, object]] = {
    "paper": {
        **_NO_DEVIATIONS,
        **{"edge_gain": 0.5, "motion_sigma": 0.16, "scale_sigma": 0.003, "training_sigma": 0.165},
        **{"rate": 0.3, "steps": 12, "first_steps": 120, "minimal_loss": 0.25, "add_error": 0.4},
    },
    # The winner of the search in docs/results.md.
    "soft-focal": {"loss": "soft_focal", "rate": 0.078, "minimal_loss": 0.012, "scale_gain": 0.69},
}


def is_user_cue(name: str) -> bool:
    """Returns whether `name` refers to a user's function, as in "module:function"."""
    return ":" in name


def parse_contrast_radii(name: str) -> tuple[float, float]:
    """Returns r_μ and r_σ from a cue name such as "contrast-3-1.5"."""
    match = re.fullmatch(r"contrast-(\d*\.?\d+)-(\d*\.?\d+)", name)
    if not match:
        raise InputError(
            f"unknown cue {name!r}; give names such as {', '.join(PAPER_CUES)} or module:function"
        )
    radii = float(match[1]), float(match[2])
    if not 0 < min(radii) <= max(radii) <= MAX_CONTRAST_RADIUS:
        raise InputError(f"the radii of the cue {name} must be above 0 and at most {MAX_CONTRAST_RADIUS}")
    return radii


@dataclasses.dataclass(frozen=True)
class DeepTrackConfig(Settings):
    """The settings of `deeptrack`."""

    BINDING = ("cues", "region", "pool_size", "training_scale", "memory_size")
    OUTLINE = Outline(
        parts={"cues": "cues", "search": "hypotheses", "pool": "pool_size", "training": "coordinate_descent"},
        common=("cues", "hypotheses", "motion_sigma", "pool_size", "steps", "rate"),
    )

    cues: tuple[str, ...] = setting(
        PAPER_CUES,
        "The CNN's input images (section 2.2): gradient, contrast-A-B for local contrast normalization with "
        "r_μ = A and r_σ = B, or module:function.",
    )
    context: float = setting(1.45, "The size of a patch relative to the target's box.", above=0, at_most=10)
    edge_gain: float = setting(
        3.0, "Gain of the edge filters that initialize the CNN's first layer; 0 means random filters."
    )

    hypotheses: int = setting(
        1500, "The number of motion hypotheses per frame (section 3.2).", at_least=1, at_most=100_000
    )
    scoring: str = setting(
        "shared",
        "How hypotheses are scored. shared: interpolated from dense score maps; boxes: by one forward pass "
        "each.",
        choices=("shared", "boxes"),
    )
    motion_sigma: float = setting(0.27, "Standard deviation of the hypotheses' centers, in patch sizes.")
    scale_sigma: float = setting(0.02, "Standard deviation of the hypotheses' log scales.")
    scale_step: float = setting(
        0.05,
        "The log scale between the three search regions, and the maximum of a hypothesis.",
        above=0,
        at_most=1,
    )
    scale_gain: float = setting(
        0.25, "The fraction of the best hypothesis's scale change that is applied to the box.", at_most=1
    )
    region: int = setting(
        72,
        "The size in pixels of the search and training regions, a multiple of 4. A patch is 32.",
        at_least=40,
        at_most=256,
    )
    close_share: float = setting(
        1 / 3,
        "The fraction of hypotheses in a second round, which refines the first's best.",
        at_most=0.9,
        static=True,
    )
    close_sigma: float = setting(
        0.025, "Standard deviation of the second-round hypotheses' centers, in patch sizes."
    )
    motion_prior: float = setting(
        3.0, "Penalty on a hypothesis's score per squared displacement, in patch sizes."
    )

    pool_size: int = setting(
        50, "Q: the maximum number of CNNs in the pool (section 3.2).", at_least=1, at_most=1000
    )
    neighbor_count: int = setting(
        5,
        "k: the number of nearest CNNs in the pool that score each hypothesis (section 3.2).",
        at_least=1,
        static=False,
    )
    models_per_frame: int = setting(10, "The maximum number of CNNs that run on one frame.", at_least=1)
    pca_components: int = setting(
        16, "The number of principal components in which the pool's prototypes are compared.", at_least=1
    )
    add_error: float = setting(
        0.09, "A trained CNN is added to the pool as a new one if its normalized loss started above this."
    )
    rank_decay: float = setting(0.99, "The factor by which the pool's ranks decay per frame.", at_most=1)

    coordinate_descent: bool = setting(
        True,
        "Train one cue per step (Algorithm 1). If false, ordinary SGD trains all K cues at once, in "
        "steps / K steps (section 4.3).",
    )
    steps: int = setting(
        16, "M: the maximum number of training steps per frame (section 3.1).", at_most=10_000
    )
    first_steps: int = setting(
        80, "The maximum number of training steps on the first frame or a correction.", at_most=10_000
    )
    minimal_loss: float = setting(
        0.04, "ε: training stops at this loss, relative to the loss of all-zero scores (section 3.1)."
    )
    rate: float = setting(0.04, "r: the learning rate (section 3.1).", above=0)
    fixed_steps: bool = setting(
        True, "Center and normalize each gradient, so that the learning rate is the step length."
    )
    weight_decay: float = setting(
        0.0, "Each training step shrinks the weights by this times the learning rate."
    )
    training_samples: int = setting(
        1500, "N: the number of training samples per frame (Eq. 2).", at_least=1, at_most=100_000
    )
    batch_size: int = setting(256, "The minibatch size of a training step.", at_least=1, at_most=100_000)
    training_sigma: float = setting(
        10.0, "Standard deviation of the training samples' centers, in patch sizes.", above=0
    )
    training_scale: float = setting(
        0.5, "Training samples are taken at log scales of 0 and ± this.", at_most=2
    )
    focus: float = setting(
        230.0, "Oversampling of the target: training samples have weights 1 + focus · IoU^focus_power."
    )
    focus_power: float = setting(22.0, "The exponent in the sampling weights 1 + focus · IoU^focus_power.")
    memory_size: int = setting(
        50, "The number of past frames in the replay buffer.", at_least=2, at_most=1000
    )
    replayed: int = setting(0, "The number of past frames replayed in each training batch.", at_most=50)
    first_frame_probability: float = setting(
        0.25, "The probability of replaying the first frame instead of a random past one.", at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.cues:
            if name != GRADIENT_CUE and not is_user_cue(name):
                parse_contrast_radii(name)
        if min(self.models_per_frame, self.pool_size) * self.hypotheses > MAX_SCORES_PER_FRAME:
            raise InputError(f"models_per_frame times hypotheses must be at most {MAX_SCORES_PER_FRAME}")
        if self.region % 4:
            raise InputError(f"region must be a multiple of 4, not {self.region}")


@dataclasses.dataclass(frozen=True)
class ClassSpecificConfig(DeepTrackConfig):
    """The settings of `deeptrack-face`, which adds a class detector to the cues (section 3.3)."""

    OUTLINE = Outline(parts={"class cue": "class_gain"})

    class_gain: float = setting(
        0.1, "The initial weight of the class detector in the CNN's joint layer (section 3.3)."
    )
