"""Linear algebra that stays accurate in float32, with its derivative rules."""
