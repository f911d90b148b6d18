"""The pieces in which state is updated and moved, and their buffers. The plan counts memory by these."""

# The elements in one part of an update: enough to repay handing it to a thread, and few enough to share out a layer.
UPDATE_CHUNK = 2**22
STAGING_BUFFERS = 3  # for the GPU's share of the update: one uploading, one downloading and one between
GRADIENT_BUFFERS = 2  # on the host, for an update in backward: one being filled and one being read
GROUP_SLOTS = 2  # for the weights of experts that stream in groups, and as many for their gradients
WHOLE_TENSOR_BLOCK = 2**25  # elements that a whole-tensor rule works on at once
DISK_CHUNK = 2**21  # elements read or written at once
DISK_SLOTS = 2  # for remainders from the disk, which works on one while the other awaits its update
DISK_THREADS = 8  # fewer leave a solid-state disk idle
GRADIENT_READERS = 24  # when only gradients are on disk. Their buffers take no more than those of DISK_THREADS
DISK_BUFFER_BYTES = 2**25  # copied between the disk and the compute device at once
