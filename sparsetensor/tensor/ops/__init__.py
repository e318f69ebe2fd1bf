"""Above autograd: products, lookups and convolutions that need no dense weight or gradient."""
