"""usage: deeptrackjax measure TRACK --out=DIR [flags]

TRACK is a CSV that track wrote. Writes measurements.csv, trajectory.png and speed.png to DIR,
and prints a line for each target. Lengths are in pixels, unless --scale gives a reference length.
The video is read again, to remove the camera's motion.
"""

import math
import re
from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.cli.render import NUMBER_PATTERN, parse_aspect_ratio
from deeptrackjax.core.errors import InputError
from deeptrackjax.postprocess import measurements
from deeptrackjax.postprocess.recording import open_recording

MAX_SQUARE_ASPECT_ERROR = 0.02  # Up to this, a reference length needs no direction.


def main(arguments: list[str]) -> None:
    """Measures a saved track, and writes the table and the plots."""
    parser = _make_parser()
    (track,) = parser.parse_arguments(arguments)
    parser.require_flags("out")
    values = parser.values
    measurements.check_options(values.smoothing, values.coordinates)
    pixel_aspect = parse_aspect_ratio("pixel_aspect", values.pixel_aspect) if values.pixel_aspect else None
    messages: list[str] = []  # Logged only after success, so that a failure prints a single line.
    recording = open_recording(track, values.video, values.fps, pixel_aspect, messages.append)
    scale, unit = _parse_scale(values.scale, recording.pixel_aspect) if values.scale else (1.0, "px")
    measurements.check_output_directory(Path(values.out), Path(track))
    with process.show_elapsed_time("measuring"):
        table = measurements.measure_recording(
            recording, scale, values.smoothing, values.coordinates, messages.append
        )
    measurements.save_measurements(table, values.out, unit)
    for message in messages:
        process.log_warning(message)
    print(*measurements.format_summary(table, unit), sep="\n")


def _make_parser() -> Parser:
    parser = Parser(__doc__, "TRACK")
    for kind, name, default, description in [
        ("string", "out", None, "The output directory."),
        ("string", "scale", None, "A reference length: PIXELS:LENGTH or X1,Y1,X2,Y2:LENGTH, as in 400:1.5m."),
        ("float", "smoothing", measurements.DEFAULT_SMOOTHING_SECONDS, "The fitting window, in seconds."),
        (
            "string",
            "coordinates",
            "background",
            "background removes the camera's motion, and image does not.",
        ),
        ("string", "video", None, "The input that was tracked; by default the one that track recorded."),
        ("float", "fps", None, "The true frame rate, which replaces the track's times and the video's rate."),
        ("string", "pixel_aspect", None, "The pixel aspect ratio, such as 4:3; by default the video's."),
    ]:
        parser.add_flag(kind, name, default, description)
    return parser


def _parse_scale(text: str, pixel_aspect: float) -> tuple[float, str]:
    """Returns the height of a pixel and its unit, from PIXELS:LENGTH or X1,Y1,X2,Y2:LENGTH."""
    endpoints_pattern, unit_pattern = ",".join([NUMBER_PATTERN] * 4), r"([^\W\d_]{1,16})"
    match = re.fullmatch(
        f"(?:{endpoints_pattern}|{NUMBER_PATTERN}(?:px)?):{NUMBER_PATTERN}{unit_pattern}", text
    )
    if not match:
        raise InputError(
            "--scale must be a number of pixels or a line's two endpoints, then its length and unit, "
            f"such as 400:1.5m or 10,20,10,420:1.5m, not {text!r}"
        )
    *numbers, unit = match.groups()
    x1, y1, x2, y2, pixel_count, length = (float(number or 0) for number in numbers)
    if pixel_count and abs(pixel_aspect - 1) > MAX_SQUARE_ASPECT_ERROR:
        raise InputError("the pixels are not square, so --scale needs a line's endpoints: X1,Y1,X2,Y2:LENGTH")
    pixel_count = pixel_count or math.hypot((x2 - x1) * pixel_aspect, y2 - y1)
    if not pixel_count or not length:
        raise InputError(f"--scale={text} has a length of 0")
    return length / pixel_count, unit
