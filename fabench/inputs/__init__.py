"""A case's tensors, and the work that they take."""
