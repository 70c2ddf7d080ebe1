"""What every layer shares: errors, the settings base, limits and progress."""
