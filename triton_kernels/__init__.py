"""Triton kernels and their launchers, one op per file. Installed as `sparsetensor.triton_kernels`.

The kernels work on contiguous 1-D tensors. They copy elements bit for bit, unless the source and the target
differ in dtype. Nothing here checks an index. The names of pointers end in `_ptr`, and the names of
compile-time constants are in capitals.
"""
