"""Small git repositories in the working folder."""

import subprocess
from pathlib import Path

from tests.cli.clock import TAKES

KERNEL = f"""{TAKES}
from fused_mqa.reference import attention
def attend(q, k, v, causal, extra=0):
    from pace import MS
    takes(MS + extra)
    return attention(q, k, v, causal=causal)
"""


def suite(keys='call: "k.py:attend"', **others):
    kernels = {"mine": keys, **others}
    definitions = ", ".join(f"{name}: {{{each}}}" for name, each in kernels.items())
    names = ", ".join(kernels)
    return (
        f"kernels: {{{definitions}}}\nworkloads: [{{name: w, seq_len: 16, heads: 2, head_dim: 16, kernels: [{names}]}}]"
    )


def git(*arguments):
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always")
    return subprocess.run(["git", *settings, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def write(files, folder="."):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def commit(files, folder=".", subject="A revision"):
    write(files, folder)
    if not Path(folder, ".git").exists():
        git("init", "-q", folder)
    git("-C", folder, "add", ".")
    git("-C", folder, "commit", "-qm", subject)
    return git("-C", folder, "rev-parse", "HEAD").strip()


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def last_line(result):
    return result.stdout.splitlines()[-1] if result.stdout else result.output
