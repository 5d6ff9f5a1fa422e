"""usage: deeptrackjax render INPUT TRACK --effect=boxes|trail|blur|crop --out=VIDEO [flags]

TRACK is the CSV that track wrote for INPUT. Nothing is tracked again.
A blur covers more, up to the whole frame, wherever a target has no reliable box, and lists those frames.
WHEN is a frame number, counted from 0, or a time such as 2.5s or 1:30.
"""

import re

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.errors import InputError

NUMBER_PATTERN = r"\s*(\d+\.?\d*|\.\d+)\s*"


def main(arguments: list[str]) -> None:
    """Writes the video and, for a blur, lists the frames that had no reliable box."""
    parser = _make_parser()
    source, track = parser.parse_arguments(arguments)
    parser.require_flags("out")
    values = parser.values
    if not all(re.fullmatch(r"[0-9]{1,10}", id) for id in values.ids or ()):
        raise InputError(f"--ids must be non-negative integers, not {','.join(values.ids)}")
    from tqdm import tqdm

    from deeptrackjax.postprocess import rendering

    warnings: list[str] = []  # Logged only after success, so that a failure prints a single line.
    with tqdm(unit="frame", disable=None) as progress_bar:

        def update_progress(frame_count: int | None) -> None:
            progress_bar.total = frame_count
            progress_bar.update()

        rendering.render(
            source,
            track,
            values.out,
            values.effect,
            ids=None if values.ids is None else list(map(int, values.ids)),
            start=values.start,
            end=values.end,
            sound=values.sound,
            trail=values.trail,
            margin=values.margin,
            lost=values.lost,
            aspect=parse_aspect_ratio("aspect", values.aspect) if values.aspect else None,
            fps=values.fps,
            channel=values.channel,
            slice=values.slice,
            notify=warnings.append,
            progress=update_progress,
        )
    for warning in warnings:
        process.log_warning(warning)
    if values.effect == "blur":
        process.log_warning(f"watch {values.out} before you share it: a box can drift unnoticed")


def parse_aspect_ratio(flag_name: str, text: str) -> float:
    """Returns the value of a `text` such as 16:9, 16/9, 16x9 or 1.78, which was given for `flag_name`."""
    match = re.fullmatch(f"{NUMBER_PATTERN}(?:[:/x]{NUMBER_PATTERN})?", text)
    width, height = (float(match[1]), float(match[2] or 1)) if match else (0, 0)
    if not width or not height:
        raise InputError(
            f"--{flag_name} must be a width and a height such as 9:16, or a number, not {text!r}"
        )
    return width / height


def _make_parser() -> Parser:
    parser = Parser(__doc__, "INPUT", "TRACK")
    for kind, name, default, description in [
        ("string", "effect", "boxes", "The effect: boxes, trail, blur or crop."),
        ("string", "out", None, "The video to write."),
        ("list", "ids", None, "The ids of the targets to use, such as 0,2; by default all."),
        ("string", "start", "0", "The first frame to render, as a WHEN."),
        ("string", "end", None, "The last frame to render, as a WHEN."),
        ("boolean", "sound", None, "Keep the input's audio. That is the default, except for a blur."),
        ("float", "trail", None, "The trail's duration in seconds; by default 2."),
        ("float", "margin", None, "Padding per side, as a fraction of the box; 0.5 for blur, 1 for crop."),
        ("string", "lost", None, "What to blur without a reliable box: auto (default), frame or boxes."),
        ("string", "aspect", None, "The crop's aspect ratio, such as 9:16; by default the frame's."),
        ("float", "fps", None, "The frame rate of an input without timestamps, if track was given one."),
    ]:
        parser.add_flag(kind, name, default, description)
    parser.forbid_repeats("effect", "render the output again for a second effect")
    parser.add_tiff_flags()
    return parser
