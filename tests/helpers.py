"""Paths and names that several test modules use."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT / "tests" / "data"
# A template matcher that compiles in about a second. Tests of commands and evaluation use it as a stub.
STUB_TRACKER = f"{ROOT}/examples/own_tracker.py:tracker"
