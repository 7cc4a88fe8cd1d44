"""`make bench`, or `make bench ARGS="loading hashing"`. docs/benchmarks.md has the figures."""
