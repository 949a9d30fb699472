"""The optimizer classes. Each names a rule from `rules/`, and gives it its defaults."""
