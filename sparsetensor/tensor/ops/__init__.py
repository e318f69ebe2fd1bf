"""Above autograd: products, lookups and convolutions that need no dense weight or gradient.

A call of `F.linear` on a packed parameter goes this way:

    shortcuts.linear -> autograd_nodes.Product -> cached_products.CachedProduct -> products.product
    -> backends.cpu.products.multiply -> backends.cpu.tiled.multiply -> the kernel by_lists

Without gradients it skips the autograd node. For a few tokens, and on a GPU, `CachedProduct` launches the
kernels itself. A call that cannot be cached goes through `shortcuts.weight_product`.
"""
