"""Readers for what NVRTC makes of CUDA C++: PTX, the debugging entries in it, and logs."""
