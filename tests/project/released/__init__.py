"""What a release promises to later versions: its public names, and that its pickles load and work.

These modules use only the public API, so that a checkout of a release can run them. `__main__.py` says how.
"""
