"""The command line: Hydra, files of settings, the help and sweeps."""
