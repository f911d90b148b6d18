"""The lanes of a timeline, under the names that records use, in the order in which they are drawn."""

COMPUTE = "compute"
UPDATE_WAIT = "waiting for the update"
TRANSFER_WAIT = "waiting for transfers"
UPLOAD = "upload"
DOWNLOAD = "download"
UPDATE = "CPU update"
GPU_UPDATE = "GPU share of the update"

LANES = (COMPUTE, UPDATE_WAIT, TRANSFER_WAIT, UPLOAD, DOWNLOAD, UPDATE, GPU_UPDATE)
