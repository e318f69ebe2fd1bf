"""`sparsetensor check`: whether the kernels give right numbers on this machine, and how fast they are.

`procedure.py` has the order of the whole check. `kernels.py`, `products.py`, `training.py` and `ranks.py`
have its cases, and `report.py` what it prints. Nothing here is public but the command.
"""
