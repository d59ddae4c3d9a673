"""The API on torch tensors."""
