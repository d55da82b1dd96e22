"""The manual names every key and column, and its example loads."""

import json
import re
from pathlib import Path

from fabench.results import COLUMNS
from fabench.suite import parse_suite
from fabench.suite.grammar import json_schema

DOCS = Path(__file__).parents[2] / "docs"
SCHEMA = json.loads(json_schema())
KEYS = {key for model in (SCHEMA, *SCHEMA["$defs"].values()) for key in model.get("properties", ())}


def test_the_example_suite_loads():
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "suites.md").read_text(), re.DOTALL)[1]
    assert len(parse_suite(example).cases) == 8


def test_every_key_and_column_is_documented():
    assert {"pacing", "seq_len", "block_q", "cases", "over"} <= KEYS
    for pages, names in ((["suites"], KEYS), (["reports", "suites", "metrics", "models"], COLUMNS)):
        text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
        assert set(names) - set(re.findall(r"`(\w+)`", text)) == set()
