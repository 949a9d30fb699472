"""One process for each replica.

A step runs `strategy` -> `overlap` -> `protocol` (its messages) -> `reducer` -> `buckets`.
Its `checksums` show whether the ranks still have the same weights.
"""
