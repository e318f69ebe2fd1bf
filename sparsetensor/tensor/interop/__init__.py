"""What other libraries, and the rest of PyTorch, need of a SparseTensor beyond its ops."""
