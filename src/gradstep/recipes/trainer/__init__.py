"""The one trainer. `loop` runs a `task` on a `process_group`, and writes a run's `folder`."""
