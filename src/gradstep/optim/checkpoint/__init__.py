"""Versioned optimizer states. docs/checkpoints.md describes the format."""

from gradstep.optim.checkpoint.format import FORMAT, KEY, Parts
from gradstep.optim.checkpoint.loading import load
from gradstep.optim.checkpoint.saving import save

__all__ = ["FORMAT", "KEY", "Parts", "load", "save"]
