"""Other packages that gradstep works with.

`import gradstep` loads `tensorboard` and `prepare_hook`, which import no other package. Users
import `transformers` and `lightning` themselves. Those two share `averaging` and `metrics`.
"""
