"""A copy of the model on each device, in one process.

`strategy` adds up the towers' gradients. A `device_replica` keeps one copy like the model, with
the help of `attributes`, `hooks` and `spectral_norm`.
"""
