"""Turns Triton's interpreter on, and spares it most of its time."""

import os
from importlib.util import find_spec


def turn_on():
    """It patches `triton.language` anew at each call of a function, but once a launch will do."""
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch
