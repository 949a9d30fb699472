"""What all recipes share: the `loop`, the `team` that runs it, and the `folder` that it writes."""
