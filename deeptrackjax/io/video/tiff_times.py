"""The times of a TIFF's frames, from the metadata of Micro-Manager, OME or ImageJ."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import ArrayLike

UNIT_NAMES = {  # By the unit's length in seconds. ImageJ's unit is free text, in which it escapes the µ.
    1e-9: ("ns", "nsec", "nanosecond"),
    1e-6: ("µs", "μs", "us", "µsec", "usec", r"\u00b5s", r"\u00b5sec", "microsecond"),
    1e-3: ("ms", "msec", "millisec", "millisecond"),
    1.0: ("s", "sec", "second"),
    60.0: ("m", "min", "minute"),
    3600.0: ("h", "hr", "hour"),
    86400.0: ("d", "day"),
}
SECONDS_PER_UNIT = {
    name + plural: seconds for seconds, names in UNIT_NAMES.items() for name in names for plural in ("", "s")
} | {"ms": 1e-3}  # It is not the plural of "m".


class FileTiming(NamedTuple):
    """What one file states about the times of its frames, in seconds."""

    timestamps: np.ndarray  # One per frame, on a clock that the files of one recording may share.
    interval: float  # The nominal time between frames, or NaN.


def read_timing(file: tifffile.TiffFile, page_indices: list[int]) -> FileTiming | None:
    """Returns the timing of the frames at `page_indices` of the open `file`, or None if it states none."""
    candidates: list[ArrayLike] = []  # The first valid list of timestamps is used.
    interval = math.nan
    if file.is_micromanager:
        tags = (file.pages[i].aspage().tags.valueof("MicroManagerMetadata", {}) for i in page_indices)
        candidates.append([_parse_seconds(tag.get("ElapsedTime-ms"), "ms") for tag in tags])
    if file.is_ome:
        planes = _read_ome_planes(file)
        timestamps, time_indices, intervals = np.transpose(
            [planes.get(index, (math.nan,) * 3) for index in page_indices]
        )
        interval = float(intervals[0])
        candidates += [timestamps, time_indices * interval]
    elif metadata := file.imagej_metadata:
        interval = _parse_seconds(metadata.get("finterval"), metadata.get("tunit", "s"))
        if not metadata.get("finterval") and (rate := _parse_seconds(metadata.get("fps"), "s")):
            interval = 1 / rate
        candidates.append(np.arange(len(page_indices)) * interval)
    for timestamps in map(_interpolate_missing, candidates):
        is_increasing = len(timestamps) == 1 or (np.diff(timestamps).min() >= 0 and np.ptp(timestamps) > 0)
        if is_increasing and np.isfinite(timestamps).all():
            return FileTiming(timestamps, interval)
    return None


def join_timings(timings: Sequence[FileTiming]) -> np.ndarray | None:
    """Returns the times of all frames of consecutive files from 0, or None if they are not all known."""
    times = [timing.timestamps for timing in timings]
    if any(
        later[0] <= earlier[-1] for earlier, later in itertools.pairwise(times)
    ):  # Each has its own clock.
        for index, (timestamps, interval) in enumerate(timings[:-1]):
            if not interval > 0:
                if len(timestamps) == 1:
                    return None
                interval = np.ptp(timestamps) / (len(timestamps) - 1)
            times[index + 1] = times[index + 1] - times[index + 1][0] + times[index][-1] + interval
    joined = np.concatenate(times)
    return joined - joined[0] if len(joined) > 1 else None


def _read_ome_planes(file: tifffile.TiffFile) -> dict[int, tuple[float, int, float]]:
    """Returns each page's DeltaT, index along T and TimeIncrement. The XML may describe other files too."""
    root, planes = ElementTree.fromstring(file.ome_metadata or ""), {}
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        axes = pixels.attrib["DimensionOrder"][:1:-1]  # Z, C and T, from the slowest to the fastest.
        sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in axes}
        if (channel := pixels.find("{*}Channel")) is not None:
            sizes["C"] = max(sizes["C"] // int(channel.get("SamplesPerPixel", 1)), 1)
        strides = {axis: math.prod(sizes[other] for other in axes[i + 1 :]) for i, axis in enumerate(axes)}
        interval = _parse_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
        by_plane: dict[int, float] = {}
        by_time_index: dict[int, float] = {}  # Some writers give only one DeltaT per time step.
        for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
            timestamp = _parse_seconds(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
            by_plane[sum(int(plane.get(f"The{axis}", 0)) * strides[axis] for axis in axes)] = timestamp
            by_time_index.setdefault(int(plane.get("TheT", 0)), timestamp)
        for data in pixels.iterfind("{*}TiffData"):
            uuid = data.find("{*}UUID")
            if uuid is not None and uuid.text != root.get("UUID") and uuid.get("FileName") != file.filename:
                continue
            first_plane = sum(int(data.get(f"First{axis}", 0)) * strides[axis] for axis in axes)
            count = int(data.get("PlaneCount", data.get("NumPlanes", "IFD" in data.attrib)))
            for offset in range(min(count or len(file.pages), len(file.pages))):
                time_index = (first_plane + offset) // strides["T"] % sizes["T"]
                timestamp = by_plane.get(first_plane + offset, by_time_index.get(time_index, math.nan))
                planes[int(data.get("IFD", 0)) + offset] = timestamp, time_index, interval
    return planes


def _parse_seconds(value: str | float | None, unit: object) -> float:
    """Returns `value` in seconds, or NaN if it is absent or no number, or if `unit` is unknown."""
    try:
        return float(str(value)) * SECONDS_PER_UNIT.get(str(unit).lower().strip(" ."), math.nan)
    except ValueError:
        return math.nan


def _interpolate_missing(timestamps: ArrayLike) -> np.ndarray:
    """Replaces each NaN that lies between two known `timestamps`."""
    values = np.asarray(timestamps)
    if not len(known := np.flatnonzero(np.isfinite(values))):
        return values
    return np.interp(np.arange(len(values)), known, values[known], math.nan, math.nan)
