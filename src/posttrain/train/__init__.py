"""Training. Start at `rl.py`, whose step shows the whole of RL."""
