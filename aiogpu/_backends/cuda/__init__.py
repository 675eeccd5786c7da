"""CUDA, through NVIDIA's `cuda-bindings`, in the primary context that other libraries use."""
