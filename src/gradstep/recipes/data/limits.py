"""How much is read. Each limit is checked from a header, before the pixels are."""

MAX_SIDE = 256  # of an image as a model sees it
MAX_BYTES = 2**32  # of a data set in memory
MAX_PIXELS = 64_000_000  # of an image file, before it is scaled
