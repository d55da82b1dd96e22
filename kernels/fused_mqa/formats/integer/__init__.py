"""Caches of integer codes. A format is a module here, and a row of `FORMATS`; `words` is all that the kernels know."""

from fused_mqa.formats.integer import int4, int8, k8v4

FORMATS = {module.FORMAT.name: module.FORMAT for module in (int8, k8v4, int4)}
