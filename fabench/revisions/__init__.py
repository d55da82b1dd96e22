"""Revisions of a git repository: checking one out, building it and importing from it. Never imports torch."""
