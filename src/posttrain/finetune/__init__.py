"""Supervised fine-tuning, of text and vision-language models. Start at `trainer.py`."""
