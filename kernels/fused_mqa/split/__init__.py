"""Sharing the keys of a cache among workers, and merging their partial results: for the decode and latent kernels."""
