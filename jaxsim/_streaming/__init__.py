"""The state of a stream: its fields, its merge, one batch of it, and its scores."""
