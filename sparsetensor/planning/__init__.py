"""The planner behind `sparsetensor plan`, which predicts the best way to spread a transformer over GPUs.

`shapes.py` and `jobs.py` describe the model, the job and the cluster. `search.py` lists the possible layouts,
and ranks them by the memory that `stages.py` predicts and the step time that `costs.py` predicts.
`launching.py` writes the launch command and the script for a layout.
"""
