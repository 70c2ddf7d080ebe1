"""Limits on users' files and settings, so that a wrong one is refused before it fills memory or runs on."""

MAX_ROW_CHARACTERS = 16_000_000
"""The longest line or row. Far beyond any model's context, with room for an inline image."""

MAX_NESTING = 32
"""How deep lists and objects may lie inside one another in a row."""

MAX_IMAGE_BYTES = 64_000_000
MAX_IMAGE_PIXELS = 50_000_000

MAX_STEPS = 1_000_000_000
"""This is high enough to mean "until I stop it"."""
MAX_EPOCHS = 1_000_000
MAX_EVALUATIONS = 1_000_000
MAX_EVAL_POINTS = 10_000
MAX_STEPS_WITH_EVAL_POINTS = 1_000_000
"""Placing the points means counting every step's tokens before the first."""

MAX_BATCH = 1_000_000
"""The examples or responses of one step."""
MAX_GROUP_SIZE = 4_096
MAX_REDRAWS = 1_000
MAX_REST_EPOCHS = 64

MAX_EXAMPLE_TOKENS = 1_000_000_000
"""Enough to mean "never cut"."""
MAX_PASS_TOKENS = 10_000_000
"""The most tokens in a micro-batch, or in one response."""
MAX_IMAGE_TOKENS = 65_536
"""A token's index within its image is stored in 16 bits."""

MAX_TARGET_ROWS = 1_000
"""Selection holds each row's similarity to each of these."""

MAX_CLIP = 1e9
"""Enough to mean "never clip", and well within fp32."""
MAX_KL_WEIGHT = 1_000
