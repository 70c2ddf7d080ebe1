"""Limits on what is read from users' files, so that a wrong file is refused before it fills memory."""

MAX_ROW_CHARACTERS = 16_000_000
"""The longest line or row. Far beyond any model's context, with room for an inline image."""

MAX_NESTING = 32
"""How deep lists and objects may lie inside one another in a row."""

MAX_IMAGE_BYTES = 64_000_000
MAX_IMAGE_PIXELS = 50_000_000
