"""The systems that the engine is measured against, imported as `megatrain.baselines`. See docs/baselines.md."""
