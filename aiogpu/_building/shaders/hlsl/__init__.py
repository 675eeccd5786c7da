"""HLSL to SPIR-V, with the same arguments and layouts from either compiler."""
