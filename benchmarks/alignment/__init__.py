"""The QaRL paper's comparison of aligned and unaligned training, at a size that a CPU can run."""
