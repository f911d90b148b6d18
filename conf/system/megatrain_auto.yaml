# The engine with state in spare GPU memory, even in an experiment that sets host placement.
name: megatrain
placement: auto
