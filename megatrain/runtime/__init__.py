"""Streams models through one device: slots, transfers, the runner and compiling."""
