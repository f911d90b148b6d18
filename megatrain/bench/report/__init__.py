"""Turns records into tables and plots. It reads nothing else, and needs no GPU."""
