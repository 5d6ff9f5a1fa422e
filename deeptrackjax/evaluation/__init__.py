"""Running trackers on data sets and scoring the results."""
