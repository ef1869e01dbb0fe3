import pytest

from rmgr.model.conditions import parse_condition
from rmgr.model.errors import Refusal


def shown(node):
    if node.operands:
        return f"({node.test} {' '.join(map(shown, node.operands))})"
    return f"{node.test}:{node.job}{'*' * node.each}"


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        (" DONE( 41.7 ) ", "done:41.7"),
        ("done(1) || ended(2) && !started(3)", "(or done:1 (and ended:2 (not started:3)))"),
        ("(done(1) or failed(2)) and not ended(3)", "(and (or done:1 failed:2) (not ended:3))"),
        ("done(40[*])&&done('a (b)'[*])", "(and done:40* done:a (b)*)"),
    ],
)
def test_the_grammar(text, tree):
    assert shown(parse_condition(text)) == tree


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("41", "column 1: expected done"),
        ("done(1) done(2)", "column 9: expected &&"),
        ("done(1) &&", "column 11: expected done"),
        ("(done(1)", r"expected \)"),
        ("faild(1)", "did you mean 'failed'"),
        ("!" * 5000 + "done(1)", "nested more than 32"),
        ("&&".join(["done(1)"] * 1001), "more than 1000 jobs"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_dependency_is_refused(text, cause):
    with pytest.raises(Refusal, match=cause):
        parse_condition(text)
