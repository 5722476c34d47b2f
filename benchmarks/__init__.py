"""The product beside the bare VMM, in one run: `python -m benchmarks`."""
