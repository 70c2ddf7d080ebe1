"""Reinforcement learning: tasks, graded samples, updates, and the loop over them."""
