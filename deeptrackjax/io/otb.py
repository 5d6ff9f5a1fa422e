"""OTB's sequence names, annotated frame ranges and download URL."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

# The Internet Archive's copy of the benchmark's site, with each sequence as NAME.zip. It lacks DragonBaby.
BASE_URL = "https://web.archive.org/web/2016id_/http://cvlab.hanyang.ac.kr/tracker_benchmark/seq"

# fmt: off
# OTB-100: Jogging and Skating2 have two targets each.
ALL_SEQUENCES = (
    "Basketball", "Biker", "Bird1", "Bird2", "BlurBody", "BlurCar1", "BlurCar2", "BlurCar3", "BlurCar4",
    "BlurFace", "BlurOwl", "Board", "Bolt", "Bolt2", "Box", "Boy", "Car1", "Car2", "Car24", "Car4", "CarDark",
    "CarScale", "ClifBar", "Coke", "Couple", "Coupon", "Crossing", "Crowds", "Dancer", "Dancer2", "David",
    "David2", "David3", "Deer", "Diving", "Dog", "Dog1", "Doll", "DragonBaby", "Dudek", "FaceOcc1",
    "FaceOcc2", "Fish", "FleetFace", "Football", "Football1", "Freeman1", "Freeman3", "Freeman4", "Girl",
    "Girl2", "Gym", "Human2", "Human3", "Human4", "Human5", "Human6", "Human7", "Human8", "Human9", "Ironman",
    "Jogging", "Jump", "Jumping", "KiteSurf", "Lemming", "Liquor", "Man", "Matrix", "Mhyang", "MotorRolling",
    "MountainBike", "Panda", "RedTeam", "Rubik", "Shaking", "Singer1", "Singer2", "Skater", "Skater2",
    "Skating1", "Skating2", "Skiing", "Soccer", "Subway", "Surfer", "Suv", "Sylvester", "Tiger1", "Tiger2",
    "Toy", "Trans", "Trellis", "Twinnings", "Vase", "Walking", "Walking2", "Woman",
)
# The sequences in the tables of the DLT and DeepTrack papers.
PAPER_SEQUENCES = (
    "Bird2", "Car4", "CarDark", "David", "David2", "Deer", "Dudek", "FaceOcc1", "FaceOcc2", "Fish", "Jumping",
    "Shaking", "Singer1", "Singer2", "Skating1", "Surfer", "Sylvester", "Trellis", "Woman",
)
# fmt: on
# The first and last annotated frame, counted from 1, where the ground truth covers only some of the frames.
ANNOTATED_RANGES = {
    "David": (300, 770),
    "Football1": (1, 74),
    "Freeman3": (1, 460),
    "Freeman4": (1, 283),
    "Diving": (1, 215),
    "Tiger1": (6, 354),  # In the copies whose ground truth has 349 rows.
}


def resolve_sequence_name(name: str) -> str | None:
    """Returns OTB's spelling of `name`, ignoring case and a target suffix as in Jogging.1, or else None."""
    base_name = re.sub(r"[.-][12]$", "", name.strip()).casefold()
    return next((candidate for candidate in ALL_SEQUENCES if candidate.casefold() == base_name), None)


def format_download_hint(root: Path, names: Iterable[str] = ()) -> str:
    """Returns a hint with the command that downloads OTB into `root`, limited to any of `names` in OTB."""
    otb_names = ",".join(dict.fromkeys(filter(None, map(resolve_sequence_name, names))))
    flag = f" --sequences={otb_names}" if otb_names else ""
    return f"to download OTB, run: deeptrackjax download otb {shlex.quote(str(root))}{flag}"
