"""Triton kernels and their launchers, one op a file. Installed as `sparsetensor.triton_kernels`.

The kernels move the elements of contiguous 1-D tensors, bit for bit. Nothing here checks an index.
"""
