"""The measurements behind experiments/speed.py, precise.py and gpu_launches.py."""
