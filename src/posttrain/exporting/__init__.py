"""This package writes a trained policy in the formats of other engines."""
