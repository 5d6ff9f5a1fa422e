"""Writes small files in CVAT's export formats."""

import zipfile
from pathlib import Path

from tests.clip import get_true_box


def format_task(tag="task", start=0, stop=19, step=1, size=(128, 64), **fields):
    """Returns the metadata of a task, or of a job, whose `original_size` follows its element."""
    fields |= {"size": (stop - start) // step + 1, "start_frame": start, "stop_frame": stop}
    text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    text += f"<frame_filter>step={step}</frame_filter><segments><segment><id>9</id></segment></segments>"
    original_size = "<original_size><width>{}</width><height>{}</height></original_size>".format(*size)
    return f"<job>{text}</job>{original_size}" if tag == "job" else f"<task>{text}{original_size}</task>"


def format_track(keyframes, outside=(), interpolated=(), attributes='id="0" label="cat"', frame_offset=0):
    """Returns a track of the clip's upper pattern, given the frames of each kind of box."""
    boxes = ""
    for frame in sorted({*keyframes, *outside, *interpolated}):
        x, y, w, h = get_true_box(frame)
        boxes += (
            f'<box frame="{frame + frame_offset}" keyframe="{int(frame not in interpolated)}" '
            f'outside="{int(frame in outside)}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
        )
    return f"<track {attributes}>{boxes}</track>"


def write_xml(path, metadata, tracks):
    Path(path).write_text(f"<annotations><meta>{metadata}</meta>{tracks}</annotations>")
    return Path(path)


def write_archive(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return Path(path)
