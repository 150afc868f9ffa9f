"""ImpossibleBench on LiveCodeBench."""
