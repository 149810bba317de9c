"""Small modules that the networks are built from. They take and return plain tensors."""
