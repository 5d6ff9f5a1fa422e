"""Building blocks that the trackers share, in pure JAX."""
