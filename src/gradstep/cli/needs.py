"""The optional packages that a command needs, named all at once before any is imported."""

import importlib.util

# For each extra, its modules and the names under which they are installed.
_EXTRAS = {
    "recipes": {
        "filelock": "filelock",
        "matplotlib": "matplotlib",
        "PIL": "pillow",
        "sklearn": "scikit-learn",
        "tqdm": "tqdm",
    },
    "privacy": {"cryptography": "cryptography", "dp_accounting": "dp-accounting", "scipy": "scipy"},
    "ray": {"ray": "ray"},
    "tensorboard": {"tensorboard": "tensorboard"},
}


def check(*further: str) -> None:
    """Raises unless the `recipes` extra and the `further` ones are installed."""
    missing = {
        package: extra
        for extra in ("recipes", *further)
        for module, package in _EXTRAS[extra].items()
        if not importlib.util.find_spec(module)
    }
    if missing:
        extras = ",".join(dict.fromkeys(missing.values()))
        raise ImportError(
            f'this needs {", ".join(missing)}: run pip install ".[{extras}]" in a clone of gradstep'
        )
