"""Reads names and signatures from vLLM's wheels, without importing them.

    pip download --no-deps vllm==0.26.0 && pip download --no-deps vllm==0.36.0
    python -m tests.fused_mqa.integrations.vllm_wheels vllm-*.whl

This rewrites `vllm_releases.json`, with what `test_vllm_releases.py` asks about. A name there has its signature if it
is a function, "" if it is anything else, and null if the release lacks it.
"""

import ast
import functools
import json
import sys
import zipfile
from pathlib import Path

FACTS = Path(__file__).with_name("vllm_releases.json")
ABSTRACT = "abstract methods"


class Wheel:
    def __init__(self, path):
        self._archive = zipfile.ZipFile(path)
        self._tree = functools.cache(self._parse)

    def fact(self, place, member):
        """`place` is `module:Name`, and `member` a name within that, or "" for itself."""
        module, path = place.split(":")
        first, *inner = path.split(".")
        module, node = self._find(module, first)
        for name in [*inner, member] if member and member != ABSTRACT else inner:
            node = node and self._members(module, node).get(name)
        if member == ABSTRACT:
            return " ".join(sorted(name for name, own in self._members(module, node).items() if _is_abstract(own)))
        return node and (_signature(node) if isinstance(node, ast.FunctionDef) else "")

    def _parse(self, module):
        stem = module.replace(".", "/")
        names = [name for name in (f"{stem}.py", f"{stem}/__init__.py") if name in self._archive.NameToInfo]
        return ast.parse(self._archive.read(names[0]) if names else "")

    def _find(self, module, name):
        """The module that defines it, and the definition."""
        statements = [x for node in self._tree(module).body for x in (node.body if type(node) is ast.If else [node])]
        if node := _defined(statements).get(name):
            return module, node
        for node in statements:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name:
                    package = module.split(".")[: -node.level] if node.level else []
                    return self._find(".".join([*package, node.module]), alias.name)
        return module, None

    def _members(self, module, node):
        """With those of the class's bases, and the fields that its methods set."""
        found = {}
        for base in reversed(node.bases):
            if isinstance(base := base.value if isinstance(base, ast.Subscript) else base, ast.Name):
                home, parent = self._find(module, base.id)
                found |= self._members(home, parent) if parent else {}
        fields = {x.attr: x for x in ast.walk(node) if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store}
        return fields | found | _defined(node.body)


def _defined(statements):
    found = {}
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            is_property = any("property" in ast.unparse(x) or "setter" in ast.unparse(x) for x in node.decorator_list)
            found[node.name] = ast.Name(node.name) if is_property else node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= {ast.unparse(x): node for x in getattr(node, "targets", None) or [node.target]}
    return found


def _is_abstract(node):
    return any(ast.unparse(x) == "abstractmethod" for x in getattr(node, "decorator_list", ()))


def _signature(function):
    """Such as `(q, out=, **options)`, without `self` and `cls`."""
    own = function.args
    required = len(own.args) - len(own.defaults)
    names = [x.arg + "=" * (place >= required) for place, x in enumerate(own.args) if x.arg not in ("self", "cls")]
    names += [f"*{own.vararg.arg}"] if own.vararg else []
    names += [x.arg + "=" * (default is not None) for x, default in zip(own.kwonlyargs, own.kw_defaults, strict=True)]
    return f"({', '.join(names + ([f'**{own.kwarg.arg}'] if own.kwarg else []))})"


def main(paths):
    from tests.fused_mqa.integrations.test_vllm_releases import questions

    facts, asked = {}, sorted(questions())
    for path in paths:
        wheel, release = Wheel(path), ".".join(Path(path).name.split("-")[1].split(".")[:2])
        for place, member in asked:
            facts.setdefault(f"{place} {member}".strip(), {})[release] = wheel.fact(place, member)
    rows = [f"{json.dumps(name)}: {json.dumps(answers, sort_keys=True)}" for name, answers in facts.items()]
    FACTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
