"""What a parameter stores, and where."""
