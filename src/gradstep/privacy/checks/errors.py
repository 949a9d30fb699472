"""What the checks tell the user. None of these quotes a loss, which has had no noise."""

_RUN_ALONE = (
    "Or give opt.minimize(function, lot=lot) a function that returns a scalar, which is run on "
    "each example alone."
)


def dependence() -> RuntimeError:
    return RuntimeError(
        "the examples mix: an example's loss or gradient in a batch is not what it is alone, so "
        "clipping cannot bound its effect. The likely causes are padding (a mean over padded "
        "positions, or positions that count it), a batch statistic (batch norm in training mode, "
        "normalised advantages, a division by the batch's size or tokens), mixup, in-batch "
        "negatives, a capacity limit among experts, and a queue of earlier batches. Mask the "
        "padding, and compute each loss from its own example only. If the loss is random, draw "
        f"with torch or in the data set, where the check can hold the draws still. {_RUN_ALONE}"
    )


def memory() -> RuntimeError:
    return RuntimeError(
        "the examples mix: an example's loss depends on the examples before it, so clipping cannot "
        "bound its effect. The likely causes are a running baseline or other batch statistic, and "
        "a queue. Keep no state that learns from the data."
    )


def mixing() -> RuntimeError:
    return RuntimeError(
        "the examples mix: autograd shows that an example's loss depends on other examples' rows, "
        "so clipping cannot bound its effect. A batch statistic, a contrastive loss and an "
        f"auxiliary loss over the batch all do that. Remove it. {_RUN_ALONE}"
    )


def spread_nan() -> RuntimeError:
    return RuntimeError(
        "an example is not finite, and its gradient cannot be kept apart from the other examples' "
        "gradients, as in a product over pairs of examples. Compute each loss from its own "
        f"example's rows only. {_RUN_ALONE}"
    )


def written(tensor: str, is_restored: bool = True) -> RuntimeError:
    outcome = "The model is as it was." if is_restored else "Load the last checkpoint."
    return RuntimeError(
        f"the forward pass writes data into {tensor}, where it gets no noise. The likely causes "
        "are a batch statistic (batch norm in training mode, which also makes the examples mix), "
        "a queue, a moving codebook, an embedding's max_norm, and an initialisation on data. Put "
        f"such a layer in eval mode, or use GroupNorm or LayerNorm. {outcome}"
    )


def miscount(examples: int, losses: int, holder: str = "batch") -> RuntimeError:
    return RuntimeError(
        f"the {holder} has {examples} examples, and backward got {losses} losses. Give it one loss "
        "for each example: add up an example's tokens, and its real and fake terms, first."
    )


def unchecked() -> RuntimeError:
    return RuntimeError(
        "no private step was taken, because the lot could not check that its examples are "
        "independent. Use opt.minimize(function, lot=lot). Or, in `for batch in lot`, call "
        "backward for each batch before the next is read, and call step after that loop."
    )
