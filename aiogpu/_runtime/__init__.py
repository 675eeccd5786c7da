"""Devices, buffers, kernels, streams and graphs, on the event loop."""
