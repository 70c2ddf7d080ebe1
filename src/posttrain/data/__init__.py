"""Tables read as examples: problems to train and evaluate on, and responses to grade."""
