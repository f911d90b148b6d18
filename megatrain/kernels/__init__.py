"""Arithmetic that is faster than PyTorch's plain form of it."""
