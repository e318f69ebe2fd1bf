"""All that depends on the internals of other libraries: private names, and callers on the stack."""
