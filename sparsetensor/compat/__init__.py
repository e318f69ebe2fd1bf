"""Everything that depends on other libraries' internals: private names, and callers found on the stack."""
