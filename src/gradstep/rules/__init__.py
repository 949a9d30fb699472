"""The mathematics, and which state each rule stores: one family a file, and no device."""
