"""Runs a configuration in a child process, measures it, and writes its record."""
