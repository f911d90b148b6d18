"""Runs a job in a supervised child process, and writes its record."""
