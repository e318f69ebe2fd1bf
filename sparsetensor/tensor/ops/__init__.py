"""Above autograd: products, lookups and convolutions that need no dense weight or gradient.

A call of `F.linear` on a packed parameter goes this way:

    shortcuts.linear -> autograd_nodes.Product -> products.ProductPlan.forward -> a backend's kernel

Without gradients, the call skips the autograd node.
"""
