"""Adapters that let the got10k toolkit and the VOT toolkit run these trackers."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.io.video import images
from deeptrackjax.tracking.targets import Targets

if TYPE_CHECKING:
    import got10k.trackers


def for_got10k(
    tracker: Tracker, name: str | None = None, seed: int = 0, origin: float = 0
) -> "got10k.trackers.Tracker":
    """Wraps `tracker` as a `got10k.trackers.Tracker`.

    Args:
        tracker: The tracker to wrap.
        name: The name of got10k's results; by default the tracker's.
        seed: The seed of the tracker's random key.
        origin: The coordinate of the first pixel. got10k passes boxes as stored, so use 1 for OTB and LaSOT.
    """
    import got10k.trackers

    offset = np.array([origin, origin, 0, 0])

    class Adapter(got10k.trackers.Tracker):
        def init(self, image: PIL.Image.Image, box: np.ndarray) -> None:
            self._targets = Targets(tracker, seed)
            self._targets.add(image, np.asarray(box) - offset)

        def update(self, image: PIL.Image.Image) -> np.ndarray:
            return np.add(self._targets.step(image)[0].box, offset)

    return Adapter(name or tracker.name, is_deterministic=True)


def serve_trax(tracker: Tracker, seed: int = 0) -> None:
    """Serves `tracker`, with `seed`, to a TraX client on standard input and output until the client quits."""
    try:
        import trax
    except ImportError as error:
        raise InputError("the TraX server needs its library: pip install 'deeptrackjax[trax]'") from error

    with trax.Server([trax.Region.RECTANGLE], [trax.Image.PATH], tracker_name=tracker.name) as server:
        targets = Targets(tracker, seed)
        while (request := server.wait()).type not in (trax.TraxStatus.QUIT, trax.TraxStatus.ERROR):
            frame = images.read_image(Path(request.image["color"].path()))
            if request.type == trax.TraxStatus.INITIALIZE:
                box = np.float32(request.objects[0][0].bounds())
                targets = Targets(tracker, seed)
                targets.add(frame, box)
                estimate = tracker.given(box)
            else:
                estimate = targets.step(frame)[0]
            region = trax.Rectangle.create(*estimate.box.tolist())
            server.status([(region, {"confidence": float(estimate.confidence)})])
