"""Guards against code that would silently give a wrong result with a packed parameter.

Each module's docstring starts with the wrong result that it prevents. Most guards detect their case through a
PyTorch hook or an override. Those that have to inspect the call stack use `compat/callers.py`.
"""
