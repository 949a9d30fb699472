"""Which tests run on the stand-in."""

# What `make test` runs there, by file and keywords, beside the tests that take an `accelerator`.
QUICK = {
    "rules/test_rule_matrix.py": "bfloat16-eager or Adam-torch.float32-triton or SOAP-torch.float64",
    "rules/test_tensor_functions.py": "eager",
    "step/test_accumulation.py": "eager",
    "step/test_skips.py": "eager or triton",
    "step/test_sparse.py": "eager and SparseAdam",
}
# A plain `pytest --stand-in` runs these folders, and elsewhere the tests that take a back end.
FOLDERS = "rules", "privacy"


def is_fit(item, by_default):
    if "numba" in item.name or any(map(item.get_closest_marker, ["on_host", "gpu"])):
        return False
    takes_one = not {"backend", "accelerator"}.isdisjoint(item.fixturenames)
    return not by_default or takes_one or item.path.parent.name in FOLDERS
