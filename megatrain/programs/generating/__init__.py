"""Generating: prompts in, sampled replies out. docs/generating.md describes it."""
