"""The manual's generated tables."""

import re
import tomllib

import pytest
from msgspec import Struct

from rmgr.model import config
from rmgr.model.configvalues import Reader
from tests.docs.tables import BLOCK, ROOT, regenerated, rows_of

PAGES = [page for page in sorted((ROOT / "docs").rglob("*.md")) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_current(page):
    text = page.read_text()
    assert text == regenerated(text), "run scripts/docs"
    for _, _, table in BLOCK.findall(text):
        if re.match(r".*\| Meaning \|\n", table):
            assert [row[0] for row in rows_of(table) if not row[-1]] == [], "write what these mean"


def test_every_table_of_the_configuration_is_there_with_defaults_that_can_be_pasted():
    tables = {
        name: table
        for _, name, table in BLOCK.findall((ROOT / "docs/reference/configuration.md").read_text())
    }
    structs = {
        name: kind
        for name, kind in vars(config).items()
        if isinstance(kind, type) and issubclass(kind, Struct) and kind.__module__ == config.__name__
    }
    assert tables.keys() == structs.keys() - {"Config", "HostTable"}
    for name, table in tables.items():
        defaults = {key.strip("`"): default for key, default, _ in rows_of(table)}
        required = {key: None for key, default in defaults.items() if default == "required"}
        written = "".join(f"{key} = {text[1:-1]}\n" for key, text in defaults.items() if text[0] == "`")
        read = Reader({}).struct(structs[name], tomllib.loads(written), (name,), required)
        assert read == structs[name](**required)
