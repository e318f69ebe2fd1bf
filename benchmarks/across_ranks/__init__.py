"""Hugging Face models on several ranks: loading, tensor parallelism, mask updates and failures."""
