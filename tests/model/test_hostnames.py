import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.model.errors import Refusal
from rmgr.model.hostnames import Selector, check_host_name, fold_names, natural_key, short_name

GROUPS = {"gpu": "g[1-2]", "all": "@gpu, login*", "a": "@b", "b": "x @a", "spare": ""}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("B, a  b", "b a"),
        ("n[3, 1-2],m", "n3 n1 n2 m"),
        ("n[08-10]", "n08 n09 n10"),
        ("r[1-2]n[1-5/4].lab", "r1n1.lab r1n5.lab r2n1.lab r2n5.lab"),
        ("z,@all,g1", "z g1 g2"),
        ("127.0.0.2 ::1", "127.0.0.2 ::1"),
        ("@spare", ""),
    ],
)
def test_names_come_in_the_order_written(text, names):
    assert Selector(text, GROUPS).names == tuple(names.split())


def test_matches_any_alias_by_name_or_glob():
    selector = Selector("@all, R[1-2]n?", GROUPS)
    assert selector.globs == ("login*", "r1n?", "r2n?")
    assert all(selector.matches(aliases) for aliases in (["g1.lab", "g1"], ["login7"], ["r2n4"]))
    assert not selector.matches(["g3", "xlogin", "r2n44"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" , ", "empty"),
        ("@gpus", "did you mean 'gpu'"),
        ("@a", "@a > @b > @a"),
        ("n[1-", "not a range"),
        ("n[5-1]", "not a range"),
        ("n[a-c]", "not a range"),
        ("n[01-3]", "not a range"),
        ("n[1-999999999999]", "more than 100,000"),
        ("a[1-1000]b[1-1000]", "more than 100,000"),
        ("a;b", "not a host name"),
        ("a*;", "not a pattern"),
    ],
)
def test_bad_selectors_are_refused(text, cause):
    with pytest.raises(Refusal, match=cause):
        Selector(text, GROUPS)


@pytest.mark.parametrize("name", ["", "-a", "a b", "a\n", "é", "a:22", "a" * 254])
def test_bad_names_are_refused(name):
    with pytest.raises(Refusal, match="host name"):
        check_host_name(name)


def test_addresses_are_never_cut():
    names = ["N1.a.example", "127.0.0.2", "::FFFF:1.2.3.4"]
    assert list(map(short_name, names)) == ["n1", "127.0.0.2", "::ffff:1.2.3.4"]


def test_sorts_and_folds_by_number():
    assert sorted(["n10", "N2", "1a", "n"], key=natural_key) == ["1a", "n", "N2", "n10"]
    assert fold_names(["node3", "node1", "node2"]) == "node[1-3]"
    assert fold_names([]) == ""


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.from_regex(r"[ab][0-2]{0,3}(-r[0-2]{1,2})?", fullmatch=True), min_size=1, max_size=20))
def test_folded_names_read_back(names):
    assert set(Selector(fold_names(names), {}).names) == names


@pytest.mark.parametrize(
    ("text", "picked"),
    [
        ("@all,!ws5", "ws1 ws2 n1"),
        ("!ws5 ws[1-5]", "ws1 ws2"),
        ("!ws*", "n1"),
        ("@gpu", "ws1 ws2"),
        ("@gpu,ws5", "ws1 ws2 ws5"),
        ("*,!@gpu", "ws5 n1"),
        ("@gpu,!WS[2,4]", "ws1"),
    ],
)
def test_a_list_can_leave_hosts_out(text, picked):
    selector = Selector(text, {"gpu": "ws*, !ws5"})
    assert [
        name for name in ("ws1", "ws2", "ws5", "n1") if selector.matches((f"{name}.lab", name))
    ] == picked.split()


@pytest.mark.parametrize(("text", "cause"), [("a, ! b", "right before"), ("@loop", "contains itself")])
def test_a_misplaced_mark_or_a_group_that_leaves_itself_out_is_refused(text, cause):
    with pytest.raises(Refusal, match=cause):
        Selector(text, {"loop": "a, !@loop"})
