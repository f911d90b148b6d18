# The streaming engine.
name: megatrain
