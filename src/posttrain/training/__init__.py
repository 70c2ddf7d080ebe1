"""What `rl` and `sft` share: the loop, the order of the data, the optimiser and the memory arithmetic."""
