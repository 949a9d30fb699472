"""Which tests run on the stand-in."""

# A plain `pytest --stand-in` runs these files, and elsewhere the tests that take a back end.
FILES = "test_custom_rules.py", "test_tensor_functions.py", "test_private_layers.py"
# What `make test` runs there, by file and keywords, beside the tests that take an `accelerator`.
QUICK = {
    "privacy/test_private_layers.py": "test_layers[ and (conv1d or RMS or table or bilinear)",
    "rules/test_rule_matrix.py": "bfloat16-eager or (Muon-torch and triton)",
    "rules/test_tensor_functions.py": "eager",
    "step/test_accumulation.py": "eager",
    "step/test_skips.py": "eager",
    "step/test_sparse.py": "eager and SparseAdam",
}
# These name the CPU, hand NumPy a tensor, or clip float64 with no optimizer to vouch for it.
ON_HOST = {
    "test_a_second_pass_that_differs_cannot_pass_the_bound",
    "test_convolutions_of_odd_shapes",
    "test_half_precision",
    "test_rows_that_nearly_cancel_do_not_hide_a_gradient",
    "test_the_convolution_kernel_refuses_to_read_outside_its_inputs",
}


def is_fit(item, by_default):
    is_marked = any(map(item.get_closest_marker, ["on_host", "gpu"]))
    if is_marked or "numba" in item.name or item.originalname in ON_HOST:
        return False
    takes_one = not {"backend", "accelerator"}.isdisjoint(item.fixturenames)
    return not by_default or takes_one or item.path.name in FILES


def has_float64(item):
    """Triton's devices have it, and the drawn combinations hand gradstep losses in it."""
    return "triton" in item.name or item.path.parent.name == "combinations"
