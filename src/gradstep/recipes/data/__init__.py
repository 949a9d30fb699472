"""Data as people keep it. `idx`, `npz` and `folders` find `sources`, which become `Images`."""

from gradstep.recipes.data.images import Images, Layout, fingerprint
from gradstep.recipes.data.loading import load, load_with_held_out
from gradstep.recipes.data.pairs import load_pairs

__all__ = ["Images", "Layout", "fingerprint", "load", "load_pairs", "load_with_held_out"]
