"""Guards against code that would otherwise give a wrong result with a packed parameter, and no error.

Each module's docstring starts with the wrong result that it prevents.
"""
