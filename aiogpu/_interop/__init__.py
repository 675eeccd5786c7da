"""Other libraries on the same memory: foreign calls, adopted arrays and DLPack."""
