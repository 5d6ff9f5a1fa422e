"""Rendering and measuring saved tracks. This package does not import JAX."""
