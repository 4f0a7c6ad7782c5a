"""Each public feature beside its peers: `python -m benchmarks [name]`."""
