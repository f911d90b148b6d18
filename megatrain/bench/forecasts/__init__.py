"""What each system would need and how fast it would be, worked out without running it."""
