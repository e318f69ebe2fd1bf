"""Reading and writing files of tensors, one tensor at a time. Nothing here knows about models."""
