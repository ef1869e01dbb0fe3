import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.config import Config, vocabulary
from rmgr.model.errors import Refusal
from rmgr.policy.expression import compile_expression

G = 2**30
KINDS = vocabulary(Config()) | {
    "desktop": "boolean",
    "notebook": "boolean",
    "rack-7": "boolean",
    "heat": "number",
    "room": "text",
    "floor": "number",
}
LOAD = {"mem": 2.0 * G, "it": 120.0, "ut": 0.5, "pg": 0.0}
FACTS = {"physmem": 16 * G, "ncpus": 4, "os": "linux", "name": "rack-7", "desktop": True, "rack-7": True}


def evaluate(text, load=LOAD, facts=FACTS):
    return compile_expression(text, KINDS).evaluate(load, facts)


def refusal(text, kinds=KINDS):
    with pytest.raises(Refusal) as caught:
        compile_expression(text, kinds)
    assert caught.value.code == "invalid_expression"
    return caught.value.message


@pytest.mark.parametrize(
    "text",
    [
        "mem > 500m && it < 5m",
        "mem == 2048m and it == 2m",
        "500m < mem AND NOT 5m < it",
        "mem == 2GiB && mem == 2 GB && it == 00:02:00 && it < 1h30m && it > 250ms",
        "mem > 0 && it > 0 && pg == 0",
        "mem > physmem * 0.1 && mem / physmem < 0.2 && mem < 20% * physmem",
        "mem / ncpus == 512m && mem == ncpus * 512m && mem / 512m == 4 && it / 1m == 2",
        "mem - 1024m == 1G && it + 1m == 180s",
        "1 + 2 * 3 == 7 && (1 + 2) * 3 == 9 && 8 - 2 - 1 == 5 && 3 / 2 == 1.5 && 2*-ut == -1",
        "ut == 50% && ut == .5 && ut == 5e-1 && ut != 1e3",
        "true || false && false",
        "desktop && !notebook && not notebook && notebook == false",
        "os == 'Linux' && os != \"bsd\"",
        "rack-7 && name == 'rack-7' && ncpus-1 == 3",
        "defined(mem) && defined(desktop) && !defined(heat) && !defined(notebook)",
        "\ufeffMEM > 1g\r\n\t&& Desktop",
    ],
)
def test_true_expressions_and_their_negations(text):
    assert evaluate(text) is True
    assert evaluate(f"!({text})") is False


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("heat > 1", None),
        ("!(heat > 1)", None),
        ("-heat + 1 != 1", None),
        ("room == 'a'", None),
        ("heat > 1 || desktop", True),
        ("heat > 1 || notebook", None),
        ("heat > 1 && desktop", None),
        ("heat > 1 && notebook", False),
        ("ut / pg > 1", None),
        ("1e308 * 10 - 1e308 * 10 != 0", None),
    ],
)
def test_three_valued_logic(text, expected):
    assert evaluate(text) is expected


def test_load_comes_before_facts_and_a_fact_of_the_wrong_type_is_unknown():
    assert evaluate("heat == 0", {"heat": 0.0}, {"heat": 5}) is True
    for text in ("floor > 1", "room == 'a'", "desktop"):
        assert evaluate(text, {}, {"floor": "two", "room": 5, "desktop": "no"}) is None


def test_names_are_the_declared_spellings():
    expression = compile_expression("MEM > 1G || defined(Heat)", KINDS)
    assert (expression.text, expression.names) == ("MEM > 1G || defined(Heat)", {"mem", "heat"})
    twins = {"Gpu": "boolean", "gpu": "boolean"}
    assert compile_expression("Gpu", twins).names == {"Gpu"}
    assert "'Gpu' or 'gpu'" in refusal("GPU", twins)


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("ut > 1 && meem < 1G", 11, "did you mean 'mem'"),
        ("ut > \u201c1\u201d", 6, "curly quote"),
        ("defined(haet)", 9, "did you mean 'heat'"),
        ("arch == x86_64", 9, "quotes"),
        ("mem > 500", 7, "500M or 500G"),
        ("5 > it", 1, "5s, 5m or 5h"),
        ("mem + 1 > 1G", 7, "needs a unit"),
        ("mem > 5h", 7, "is a duration"),
        ("mem > it", 7, "is a size"),
        ("ut > 1G", 6, "plain number"),
        ("mem * mem > 1G", 7, "cannot take"),
        ("mem > 5x", 7, "not a number"),
        ("ut > 1e999", 6, "too large"),
        ("os > 'a'", 1, "only == and !="),
        ("os + 1 > 2", 1, "needs numbers"),
        ("desktop && mem", 12, "not a condition"),
        ("ut = 1", 4, "=="),
        ("desktop & notebook", 9, "&&"),
        ("os == 'linux", 7, "never closed"),
        ("ut >", 5, "a name or a value"),
        ("(ut > 1", 8, "')'"),
        ("0 < ut < 1", 8, "two comparisons"),
        ("desktop notebook", 9, "operator is missing"),
        ("__import__('os')", 11, "only function"),
    ],
)
def test_an_error_points_at_the_column(text, column, words):
    problem, shown, caret = refusal(text).split("\n")
    assert problem.startswith(f"column {column}: ")
    assert words in problem
    assert (shown, caret) == ("  " + text, " " * (column + 1) + "^")


def test_limits():
    assert "empty" in refusal(" ")
    assert "too long" in refusal("desktop || " * 500 + "desktop")
    for text in ("(" * 2000 + "desktop" + ")" * 2000, "!" * 4000 + "desktop", "1+" * 2000 + "1 > 0"):
        assert "levels deep" in refusal(text)
    assert evaluate("notebook || " * 300 + "desktop") is True


def test_control_characters_stay_out_of_messages():
    assert "\x1b" not in refusal("ut > \x1b[2J")


WORDS = [*KINDS, *"+-*/()<>!'.%\0é²", "==", "&&", "or", "defined", "0", "5m", "2", "1G", "'a'", " ", "true"]


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=7), st.sampled_from(["", " "]))
def test_any_text_is_refused_or_evaluates(words, gap):
    try:
        expression = compile_expression(gap.join(words), KINDS)
    except Refusal as error:
        assert error.code == "invalid_expression"
    else:
        assert expression.evaluate(LOAD, FACTS) in (True, False, None)


def test_the_parser_is_not_loaded_until_it_is_needed():
    code = "import sys, rmgr.policy.expression; print('lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
