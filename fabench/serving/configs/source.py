"""Finding a config on disk or on the Hugging Face hub, and parsing it."""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from fabench.errors import SuiteError
from fabench.serving.files import read_text

MAX_MIB = 4
BUILT_IN = ("llama3-8b", "llama3-8b-mqa")  # the shapes that `fabench model` has under these names
_FILE_NAME = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)


def find_config(name: str, home: Path) -> Path:
    """The file that `name` stands for: a file or folder from `home`; else a built-in shape, or `owner/model`."""
    path = home / Path(name).expanduser()
    if not os.path.lexists(path) and name in BUILT_IN:
        return Path(__file__).with_name(f"{name}.json")
    if not os.path.lexists(path) and _HUB_NAME.fullmatch(name):
        return _download(name)
    if not os.path.lexists(path) and _HUB_NAME.fullmatch(f"owner/{name}"):
        raise SuiteError("no such file or folder; a model on the hub is named as owner/model", str(path))
    return _file(path)


def read_fields(path: Path) -> dict[str, Any]:
    """The file's contents. `path` is the file or its folder. Raises `SuiteError`."""
    path = _file(path)
    try:
        fields = json.loads(read_text(path, "config", MAX_MIB))
    except json.JSONDecodeError as error:
        raise SuiteError(f"not valid JSON: {error.msg}", str(path), error.lineno) from None
    except (ValueError, RecursionError):
        raise SuiteError("a number is too long, or the nesting too deep", str(path)) from None
    if not isinstance(fields, dict):
        raise SuiteError("a config must be a JSON object", str(path))
    return fields


def _file(path: Path) -> Path:
    return path / _FILE_NAME if os.path.isdir(path) else path


@cache
def _download(name: str) -> Path:
    import huggingface_hub  # slow to load, and seldom needed

    try:
        return Path(huggingface_hub.hf_hub_download(name, _FILE_NAME))
    except Exception as error:  # those of its HTTP client too, which differs between its releases
        cause = " ".join(str(error.__cause__ or error).split())
        raise SuiteError(f"no such file or folder, and the hub gave no {_FILE_NAME}: {cause}", name) from None
