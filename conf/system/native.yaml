# Plain PyTorch with everything on the device.
name: native
