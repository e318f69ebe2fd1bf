"""The planner, which predicts how many pipeline stages a transformer needs and what a step will cost."""
