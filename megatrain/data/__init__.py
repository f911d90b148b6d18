"""Turns files, built-in text or random tokens into batches."""
