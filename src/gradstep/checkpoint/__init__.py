"""Versioned optimizer states. docs/checkpoints.md describes the format."""

from gradstep.checkpoint.format import FORMAT, KEY
from gradstep.checkpoint.loading import load
from gradstep.checkpoint.saving import save

__all__ = ["FORMAT", "KEY", "load", "save"]
