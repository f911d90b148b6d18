"""Devices, memory, disks, NUMA nodes, ranks and the timeline."""
