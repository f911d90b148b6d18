# ZeRO-Infinity, with master weights, moments and gradients on disk.
name: infinity
