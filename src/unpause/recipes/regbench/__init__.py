"""Learning a regular language from examples in the context: RegBench (arXiv 2401.12973)."""
