"""Other packages that gradstep writes to."""
