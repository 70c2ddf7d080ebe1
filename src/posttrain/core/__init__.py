"""What every layer shares: errors, safe writes, limits, progress, statistics and wording."""
