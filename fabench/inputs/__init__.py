"""A case's tensors and the work that they take, and the files that describe cases: model configs and traces."""
