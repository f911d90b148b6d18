"""A run's keys, and the checks on them."""
