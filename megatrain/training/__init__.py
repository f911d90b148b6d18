"""The one training loop, shared by every system."""
