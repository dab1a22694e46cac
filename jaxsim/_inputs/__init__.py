"""Everything that turns what users pass into (samples x features) arrays."""
