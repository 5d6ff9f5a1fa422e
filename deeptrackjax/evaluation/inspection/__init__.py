"""The diagnostics of one run, as a video, figures and an HTML page."""
