"""`sparsetensor check`, which tests the kernels for correct results on this machine, and times them.

`procedure.py` runs the whole check. `kernels.py`, `products.py`, `training.py` and `ranks.py` define the test
cases, `timings.py` the timings, and `report.py` the output. Only the command is public.
"""
