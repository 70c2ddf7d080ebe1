"""Times posttrain beside its peers on one workload. Run `python -m benchmarks.speed --help`."""
