"""Hydra configuration. It is a package so that it travels in a wheel."""
