"""Patching an installed distribution in place, verifying it and restoring it: without git, torch or a network."""
