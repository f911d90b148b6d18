"""The streaming engine. `schedule.py` holds the training step, and `engine.py` puts the parts together."""
