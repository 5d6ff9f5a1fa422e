"""Offline training of the box head of `fast` and `robust`."""
