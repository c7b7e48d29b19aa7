"""Speed, memory and endurance. Run them from a checkout: `python -m benchmarks.speed`."""
