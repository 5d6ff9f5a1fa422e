"""Library code that only the experiment binaries use."""
