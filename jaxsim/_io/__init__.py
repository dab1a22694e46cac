"""Files: activations in the formats that users have, collected folders, and results as JSON."""
