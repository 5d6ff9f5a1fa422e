"""The tracker precise: SAM 2.1 on a crop around the target."""
