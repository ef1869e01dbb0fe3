"""The README's headline figures are those of the page on performance."""

import re

from tests.docs.tables import ROOT, rows_of

NUMBER = r"[0-9]+(?:[.,][0-9]+)*%?"
# The words around each figure in the README, and the label of the row and the column that it comes from.
HEADLINES = {
    "{} ms after a lock": ("a lock until the job is stopped, ms", 2),
    "{} ms after it is submitted": ("a submit until the job's first output, ms", 2),
    "{} jobs a second": ("an array of `/bin/true`, jobs a second", 2),
    "{} simulated hosts": ("`hosts --count`", 1),
    "{} of a core": ("the master's CPU over 60 s, of one core", 1),
}


def test_each_figure_in_the_readme_is_the_one_that_was_measured():
    speed = " ".join((ROOT / "README.md").read_text().split("## Speed\n")[1].split("\n## ")[0].split())
    rows = rows_of((ROOT / "docs/reference/performance.md").read_text())
    for words, (label, column) in HEADLINES.items():
        [row] = [row for row in rows if label in row]
        assert " " + words.format(re.match(NUMBER, row[column])[0]) in speed
    assert len(re.findall(NUMBER, speed)) == len(HEADLINES), "add the new figure to HEADLINES"
