"""Benchmarks of speed, memory, traffic and accuracy, each beside a baseline that is measured in the same run.

`run.py` has what all the commands share, `results.py` the format that they write, and `manual.py` the
command that copies recorded results into the README and the docs.
"""
