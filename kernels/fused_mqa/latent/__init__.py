"""Decode over a latent cache: one wide head, whose keys begin with their values."""
