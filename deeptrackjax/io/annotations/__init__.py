"""Reads and writes annotation files: ground truth, marks, tracks and masks."""
