"""From CUDA C++ or Slang to a cubin. All but `locate` belongs in a worker process."""
