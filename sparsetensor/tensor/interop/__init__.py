"""Overrides for tensor features that involve no ATen op, such as `.data`, `.grad` and `data_ptr()`."""
