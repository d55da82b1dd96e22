"""Decode over a cache of integer codes on Hopper, in Gluon."""
