"""Triton kernels and their launchers, one op a file. Installed as `sparsetensor.triton_kernels`.

The kernels move bits: callers pass contiguous 1-D integer views, so one kernel serves every dtype of a
width. Nothing here checks an index.
"""
