"""Shortcuts: matrix products, embeddings and convolutions that return a packed weight gradient.

If these layers ran as ATen ops below autograd, the weight's gradient would be computed dense and then packed.
So `__torch_function__` replaces each call with one autograd node whose backward computes the gradient packed:

- `shortcuts.py` and `convolutions.py` decide whether a shortcut applies.
- `autograd_nodes.py` has the autograd nodes. They are skipped when gradients are disabled.
- `products.py` and `lookups.py` choose between the sparse and the dense route, and call the backend.
- `repeats.py` runs a product of a few tokens again without those decisions, as generation needs.

For example, `F.linear` on a packed parameter takes this path:

    shortcuts.linear -> autograd_nodes.Product -> products.ProductPlan.forward -> a backend's kernel
"""
