"""`make gpu`: the check, the tests and the GPU benchmarks, in parts that each end within ten minutes.

`parts.py` lists and runs them, `figures.py` has the benchmarks, and `carrying.py` takes the results into a
machine's file. Beside the library's own needs, only the tests need anything: pytest.
"""
