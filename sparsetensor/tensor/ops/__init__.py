"""Above autograd: products, lookups and convolutions that need no dense weight or gradient.

A call of `F.linear` on a packed parameter goes this way:

    shortcuts.linear -> shortcuts.weight_product -> autograd_nodes.Product -> products.product
    -> backends.cpu.products.multiply -> backends.cpu.tiled.multiply -> the kernel by_lists

Without gradients it skips the autograd node, and for a few tokens `cached_products` skips the choices too.
"""
