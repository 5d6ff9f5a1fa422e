"""usage: deeptrackjax track INPUT... --box=X,Y,W,H [flags]

INPUT is a video, a directory of frames, a TIFF stack, a camera (0, camera:0), -, a named pipe or a URL.
A box is its top left corner and its size, in pixels. Without one, a window opens to drag boxes in.
WHEN is a frame number, counted from 0, or a time such as 2.5s or 1:30.
In --boxes, --out, --render and --masks, {name} and {folder} expand to each input's name and directory.
--boxes and --out may be directories. A new --out without a suffix is one.
"""

import os
from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser

# The suggested correction command rebuilds or drops these flags, and copies all others.
REBUILT_FLAGS = ("box", "point", "boxes", "correct", "out", "render", "masks", "resume")


def main(arguments: list[str]) -> None:
    """Parses `arguments` into a `TrackRequest`, and runs it on each input."""
    parser = _make_parser()
    source_names, spec = parser.parse_with_tracker(arguments)
    process.configure_jax()
    process.prefetch_programs(spec.name)
    from deeptrackjax.cli import marking, outputs, track_batch, track_request

    values = parser.values
    track_path, video_path = (Path(p) if p and p != "-" else None for p in (values.out, values.render))
    box_path, mask_directory = (Path(path) if path else None for path in (values.boxes, values.masks))
    boxes = tuple(
        marking.PointText(text) if name == "point" else text
        for name, text in parser.get_ordered_values("box", "point")
    )
    template = track_request.TrackRequest(
        source_name=source_names[0],
        fps=values.fps,
        channel=values.channel,
        z_slice=values.slice,
        mark_flags=marking.MarkFlags(boxes, box_path, tuple(values.correct), values.label),
        start=values.start,
        end=values.end,
        backward=values.backward,
        spec=spec,
        seed=values.seed,
        outputs=outputs.OutputConfig(
            track_path, values.format, video_path, mask_directory, values.preview, print_rows=not track_path
        ),
        has_trailing_slash=(values.out or "").endswith(("/", os.sep)),
        resume=values.resume,
        copied_flags=tuple(parser.serialize_flags(REBUILT_FLAGS)),
    )
    track_batch.run_on_sources(template, source_names)


def _make_parser() -> Parser:
    parser = Parser(__doc__, "INPUT...")
    add_flag = parser.add_flag
    parser.add_ordered_flag("box", "X,Y,W,H or X,Y,W,H@WHEN. Repeat it for more targets.")
    parser.add_ordered_flag(
        "point", "X,Y or X,Y@WHEN on a target, in place of --box. Needs --tracker=precise."
    )
    add_flag("string", "boxes", None, "A table with one box per row, CVAT's .xml, or a MOT .zip.")
    parser.forbid_repeats("boxes", "merge the files into one")
    add_flag(
        "multi_string", "correct", [], "[ID:]X,Y,W,H@WHEN: a target's true box. Omit X,Y,W,H to drag it."
    )
    add_flag("string", "start", "0", "The first frame, as WHEN.")
    add_flag("string", "end", None, "The last frame, as WHEN.")
    add_flag("boolean", "backward", False, "Also track each box back to the previous one, or to the start.")
    add_flag("string", "out", None, "The output file for the boxes: .csv, .txt, CVAT's .xml, or a MOT .zip.")
    add_flag("boolean", "resume", False, "Continue a stopped or shorter run that had the same --out.")
    format_help = "The format of the boxes. By default it is inferred from --out, or else csv."
    add_flag("enum", "format", None, format_help, enum_values=["csv", "mot", "cvat"])
    add_flag("string", "label", None, "The label, in .xml or .zip output, of targets with none in --boxes.")
    add_flag("string", "render", None, "A video to write, with the boxes and any masks drawn.")
    add_flag("string", "masks", None, "A directory for one indexed PNG per frame. Needs --tracker=precise.")
    add_flag("boolean", "preview", False, "Show the boxes in a window while tracking.")
    fps_help = "The frame rate of a directory, a TIFF or a raw stream, in place of a stated or assumed one."
    add_flag("float", "fps", None, fps_help, lower_bound=1e-6, upper_bound=1e6)
    parser.add_tiff_flags()
    parser.add_seed_flag()
    return parser
