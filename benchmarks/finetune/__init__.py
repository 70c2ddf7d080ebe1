"""Fine-tuning: its speed beside TRL, and what it teaches a vision-language model."""
