"""Runs MegaTrain from a checkout. `python run.py --help` lists the settings."""

from megatrain.cli.main import main

if __name__ == "__main__":
    main()
