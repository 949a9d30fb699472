"""One process for each replica.

A step runs `strategy` -> `overlap` -> `protocol` (its messages) -> `reducer` -> `buckets`.
"""
