"""The two passes over memory. Nothing here knows a rule by name.

`element` says what happens to one element, `trace` records that as a `Program`, and an executor
runs programs over a `Table` of checked tensors.
"""
