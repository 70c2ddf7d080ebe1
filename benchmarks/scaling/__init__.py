"""How well the scaling laws are fitted: on published runs, on simulated ones, and how fast."""
