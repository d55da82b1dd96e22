"""The Hopper kernels: one for few heads over 656 bytes a token, and one for many heads or 16 bits."""
