"""An RL step on one GPU, beside `generate` and a bf16 learner. The model is random, so needs no download."""
