from rmgr.core.ops import sessions
from rmgr.core.ops.access import Caller
from rmgr.model.records import SessionRecord
from tests.core.harness import ADA, ADMIN, BOB, Lab, refused


def begin(lab, id, user="ada", host=None):
    lab.skip(1)
    lab.do(sessions.begin, SessionRecord(id, user, lab.wall, lab.wall + 3600, host))


def ids(lab, caller):
    return [session.id for session in lab.do(sessions.visible_to, caller)]


def test_a_host_that_is_not_trusted_can_neither_revoke_nor_crowd_out_a_users_other_sessions(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_OF_A_USER", 2)
    monkeypatch.setattr(sessions, "MOST_OF_A_HOST", 3)
    lab, claimed = Lab(), Caller("ada", "viewer", host="a")
    begin(lab, "own")
    for id in "123":
        begin(lab, id, host="a")
    assert (ids(lab, ADA), ids(lab, claimed), ids(lab, BOB)) == (["own", "2", "3"], ["2", "3"], [])
    with refused("not_found"):
        lab.do(sessions.revoke, claimed, "own")
    begin(lab, "bobs", "bob", host="a")
    with refused("too_many", "the users of a have 3 sessions"):
        begin(lab, "4", "eve", host="a")


def test_sessions_outlive_a_restart_and_leave_the_store_once_they_have_expired():
    lab = Lab()
    begin(lab, "old")
    lab.restart()
    assert ids(lab, ADMIN) == ["old"]
    lab.skip(3600)
    assert ids(lab, ADMIN) == []
    begin(lab, "new")
    assert list(lab.store.snapshot().sessions) == ["new"]
