"""The benchmarks behind scripts/bench. Each sets itself up, and measures beside a baseline in the same run."""
