"""Offline training of DLT's encoder, DeepTrack's class cue and the box head of `fast` and `robust`."""
