"""Speeds up Triton's interpreter in every process of the tests, which have this folder on their PYTHONPATH.

It waits for the interpreter to be imported, since some processes must not import Triton, or not yet.
"""

import sys
from dataclasses import replace
from importlib.machinery import PathFinder

INTERPRETER = "triton.runtime.interpreter"


def speed_up(interpreter):
    """Spares it two kinds of work that change no result, and take two thirds of its time."""
    # It computes each integer again in 64 bits, for an overflow check that only asserts under `debug`.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` at each call of a jitted function, though a patch lasts until the launch ends.
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if (module := id(function.__globals__)) in patched:
            return None
        patched.add(module)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


class AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != INTERPRETER or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), speed_up(module))
        return spec


if not any(getattr(finder, "__name__", None) == AfterImport.__name__ for finder in sys.meta_path):
    sys.meta_path.insert(0, AfterImport)
