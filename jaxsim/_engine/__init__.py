"""Plans a job of many pairs, and runs it within a memory limit on one device or many."""
