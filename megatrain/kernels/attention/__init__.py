"""Attention without masks, for packed rows, windows, sinks and rows in slices."""
