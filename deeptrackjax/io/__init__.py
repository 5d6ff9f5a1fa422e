"""Files in and out: video, boxes, data sets and weights."""
