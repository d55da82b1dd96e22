"""Attention to chosen keys of one wide KV head, whose first columns are also V."""
