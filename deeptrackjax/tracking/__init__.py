"""Running trackers on videos: the registry, the loop over frames, batching, resuming and saved states."""
