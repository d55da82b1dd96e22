"""A config's keys, with a record of those that were read. A bad value raises ValueError with its key."""

from typing import Any

MAX_LAYERS = 4096
# Other names under which files give the same number.
_SYNONYMS = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "sliding_window": ("sliding_window_size",),
}


class Fields:
    def __init__(self, given: dict[str, Any], defaults: dict[str, Any] | None = None) -> None:
        """`defaults` is what the model's code assumes for a key that the file leaves out."""
        self.given, self._defaults, self._read = given, defaults or {}, set[str]()

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self.given.get(key, self._defaults.get(key))

    def skip(self, *keys: str) -> None:
        """Marks keys that are understood, and change nothing here."""
        self._read.update(keys)

    def unread(self) -> dict[str, Any]:
        """A key that is null or empty says nothing."""
        return {
            key: value for key, value in self.given.items() if key not in self._read and value not in (None, [], {})
        }

    def updated(self, keys: dict[str, Any]) -> "Fields":
        """With one layer's own keys. What is read there counts as read here."""
        layer = Fields(self.given | keys, self._defaults)
        layer._read = self._read
        return layer

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, True, False):
            raise ValueError(f"{key}: expected true or false; got {value!r:.60}")
        return bool(value)

    def number(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """Required unless it has a `default`. Where a file has it under several names, they must agree."""
        names = (key, *_SYNONYMS.get(key, ()))
        self.skip(*names)
        found = {name: self.get(name) for name in [name for name in names if name in self.given] or [key]}
        found = {name: whole(name, value, least) for name, value in found.items() if value is not None}
        if len(set(found.values())) > 1:
            raise ValueError(" and ".join(f"{name} {value}" for name, value in found.items()) + " disagree")
        if not found and default is None:
            raise ValueError(f"it has no {key}")
        return next(iter(found.values()), default)  # type: ignore[return-value]

    def layers(self, key: str = "num_hidden_layers", default: int | None = None) -> range:
        return layer_range(self.number(key, default))

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key), list):
            raise ValueError(f"it has no {key}" if value is None else f"{key}: expected a list; got {value!r:.60}")
        layer_range(len(value))
        return value

    def section(self, key: str) -> dict[str, Any]:
        return mapping(key, self.get(key) or {})


def layer_range(count: int) -> range:
    if count > MAX_LAYERS:
        raise ValueError(f"a model may have at most {MAX_LAYERS:,} layers")
    return range(count)


def whole(key: str, value: Any, least: int = 1) -> int:
    if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
        raise ValueError(f"{key}: expected a whole number of at least {least}; got {value!r:.60}")
    return int(value)


def mapping(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value
