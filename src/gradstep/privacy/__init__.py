"""Differentially private SGD (Abadi et al. 2016), on models that are not wrapped or rewritten.

`privacy` is the public face. `sampling`, `lots` and `loader` draw and serve the examples, `source`
sums their clipped gradients (`per_example/`), and `mechanism` adds the noise and charges the
`ledger`. `checks/` makes sure that clipping an example bounds its effect.
"""

from gradstep.privacy.accounting import epsilon_for_noise, noise_for_budget
from gradstep.privacy.per_example.site import Site, layer_kind
from gradstep.privacy.privacy import Privacy

__all__ = ["Privacy", "Site", "epsilon_for_noise", "layer_kind", "noise_for_budget"]
