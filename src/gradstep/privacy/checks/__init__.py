"""Checks the contract on which clipping rests.

An example's loss is what it would be alone, and the forward pass writes no data into the model.
`checker` decides when to look, and `trial` looks: it runs a batch, and then some of its examples
alone. Each of those is a `dry_run`, in which `draws` holds random numbers constant and
`model_state` takes back every write.
"""
