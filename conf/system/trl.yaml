# TRL's GRPOTrainer, with all its state on the GPU in the type of the arithmetic.
name: trl
