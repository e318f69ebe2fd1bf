"""Triton kernels and their launchers, one op a file. Installed as `sparsetensor.triton_kernels`.

The kernels work on contiguous 1-D tensors, and move their elements bit for bit, unless the two sides differ
in dtype. Nothing here checks an index. The names of pointers end in `_ptr`, and those of compile-time
constants are in capitals.
"""
