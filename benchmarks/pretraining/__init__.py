"""Pretraining a small Llama on real text: which pruning defaults train best, and whether sparsity pays."""
