"""Every kind of request, from every kind of caller."""

import json
import os
from typing import NamedTuple

import pytest

from ckptserver import Denied, NotFound
from ckptserver.daemon.native import handlers
from tests.support import wire
from tests.support.commands import succeeded
from tests.support.sites import folder_fleet
from tests.support.spools import fill, get, put, states

SIM = "alice/sim"
JOBS = (SIM, "alice/hidden", "bob/hidden")
READS, CHANGES, NEVER = "reads", "changes", "is not for a token"


class Row(NamedTuple):
    does: str
    fields: dict
    """The values JOB and ID stand for each job in turn, and for a transfer of it."""
    then: tuple = ()
    """The messages that complete it."""


JOB, ID = "the job", "its transfer"
# In an order in which each succeeds, if it is allowed.
REQUESTS = {
    "status": Row(READS, {"job": JOB, "pending": True}),
    "jobs": Row(READS, {}),
    "owners": Row(READS, {}),
    "diagnose": Row(READS, {"since": 3600}),
    "probe": Row(READS, {}),
    "transfers": Row(READS, {"job": JOB}),
    "list": Row(READS, {"job": JOB}),
    "history": Row(READS, {"job": JOB}),
    "restore": Row(READS, {"job": JOB, "run": 3}, [{"type": "confirm"}]),
    "token": Row(NEVER, {}),
    "verify": Row(CHANGES, {"job": JOB}),
    "cancel": Row(CHANGES, {"id": ID}),
    "pin": Row(CHANGES, {"job": JOB, "key": "k", "pin": "new"}),
    "unpin": Row(CHANGES, {"job": JOB, "key": "k", "pin": "best"}),
    "reject": Row(CHANGES, {"job": JOB, "number": 1}),
    "store": Row(
        CHANGES, {"job": JOB, "upload": "u" * 16}, [{"type": "commit", "files": 0, "bytes": 0}]
    ),
    "leave": Row(CHANGES, {"job": JOB, "run": 1, "ending": "failed"}),
    "overdue": Row(CHANGES, {"job": JOB, "run": 1, "seconds": 1, "cause": "c", "detail": "d"}),
    "start": Row(CHANGES, {"job": JOB, "key": "k"}),
    "copy": Row(CHANGES, {"source": JOB, "job": JOB, "key": "0" * 32, "force": True}),
    "finish": Row(CHANGES, {"job": JOB}),
    "remove_empty": Row(CHANGES, {"job": JOB}),
    "remove": Row(CHANGES, {"job": JOB, "key": "k"}),
    "remove_idle": Row(CHANGES, {"idle": 1e-6}),
}


class Caller(NamedTuple):
    sees: tuple
    read_only: bool
    issued: dict
    """What the admin's token has."""
    derived: dict | None = None
    """What its holder then adds."""


ADMIN = {"owner": "root", "admin": True}
lengthy = pytest.mark.lengthy
CALLERS = {
    "a read-only token for a job": Caller((SIM,), True, {}, {"job": "sim", "read_only": True}),
    "a derived token for a job": Caller((SIM,), False, {}, {"job": "sim"}),
    "an issued token for a job": Caller((SIM,), False, {"job": "sim"}),
    "an admin's token, narrowed to a job": Caller((SIM,), False, ADMIN, {"job": SIM}),
    "an owner": Caller(JOBS[:2], False, {}),
    "an owner's derived token": Caller(JOBS[:2], False, {}, {}),
    "a read-only owner": Caller(JOBS[:2], True, {}, {"read_only": True}),
    "a stranger": Caller((), False, {"owner": "carol"}),
    "an admin": Caller(JOBS, False, ADMIN),
    "a read-only admin": Caller(JOBS, True, ADMIN, {"read_only": True}),
}
QUICK = [*CALLERS][:1]
ON_A_FLEET = [*CALLERS][:2]


class Site:
    """Jobs that show in every listing: with pins, vain starts, a waiting part and an upload."""

    def __init__(self, server, stack):
        self.server = server
        self.admin = admin = server.client(token=server.token(**ADMIN))
        for job in JOBS:
            put(admin, job, pin="best")
            for _ in range(3):
                admin.start(job)
            put(admin, job, label="step", part=(0, 2))
            peer = stack.enter_context(wire.logged_in(server, job.partition("/")[0]))
            peer.call("overdue", job=job, run=3, seconds=1, cause="c", detail="d")
            assert peer.begin_store(job)["type"] == "ready"
        put(admin, "alice/hidden-and-idle")
        self.ids = {each.job: each.id for each in admin.transfers()}

    def facts(self, jobs):
        admin = self.admin
        listed = [(each.job, each.state, each.run) for each in admin.jobs() if each.job in jobs]
        ids = [each.id for each in admin.transfers() if each.job in jobs]
        return listed, ids, [(admin.list(job), admin.history(job)) for job, *_ in listed]

    def ask(self, token, kind, row, job):
        """Gives `ok` or the error's code, and all that the server has said."""
        stand_ins = {JOB: job, ID: self.ids.get(job)}
        with wire.Peer(self.server) as peer:
            assert peer.log_in(token)["type"] == "welcome"
            peer.send(kind, **{key: stand_ins.get(each, each) for key, each in row.fields.items()})
            for message in row.then:
                peer.send(**message)
            said = [peer.receive()]
            while said[-1]["type"] not in ("ok", "error"):
                said.append(peer.receive())
        return said[-1].get("code", "ok"), json.dumps(said)


def test_the_table_has_every_kind_of_request():
    assert REQUESTS.keys() == handlers.HANDLERS.keys()


@pytest.mark.parametrize(
    ("name", "fleet"),
    [pytest.param(name, False, marks=() if name in QUICK else lengthy) for name in CALLERS]
    + [pytest.param(name, True, marks=lengthy) for name in ON_A_FLEET],
)
def test_a_caller_sees_and_changes_only_what_it_may(serve, stack, tmp_path, name, fleet):
    server = folder_fleet(serve, tmp_path, 1)[0] if fleet else serve()
    site, caller = Site(server, stack), CALLERS[name]
    token = server.token(**caller.issued)
    if caller.derived is not None:
        token = server.client(token=token).token(**caller.derived)
    unseen = [job for job in JOBS if job not in caller.sees]
    # Whoever sees no hidden job must not learn that there is one, nor whose.
    secrets = unseen + ["hidden"] * (len(unseen) > 1) + ['"bob'] * ("bob/hidden" in unseen)
    idle = ["alice/hidden-and-idle"] * (caller.read_only or len(unseen) > 1)
    fixed = [*(JOBS if caller.read_only else unseen), *idle]
    before = site.facts(fixed)

    for kind, row in REQUESTS.items():
        may = row.does == READS or (row.does == CHANGES and not caller.read_only)
        names_a_job = bool({JOB, ID} & {*row.fields.values()})
        for job in JOBS if names_a_job else [None]:
            outcome, said = site.ask(token, kind, row, job)
            if may and job not in unseen:
                assert outcome == "ok", (kind, job, said)
            else:
                assert outcome == ("not-found" if may and kind == "cancel" else "denied"), said
            # A refusal may repeat the name that it was given.
            told = said.replace(job, "") if JOB in row.fields.values() else said
            assert not [each for each in secrets if each in told], (kind, said)
        if kind in ("status", "transfers"):
            outcome, said = site.ask(token, kind, Row(READS, {"pending": True}), None)
            assert [job for job in JOBS if f'"{job}"' in said] == [*caller.sees]
            assert not [each for each in secrets if each in said], (kind, said)

    assert site.facts(fixed) == before
    assert [each.job for each in site.admin.jobs() if each.job not in fixed] == []


def test_a_new_kind_of_request_is_closed_to_limited_tokens(server, client, monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, "novel", handlers.HANDLERS["jobs"])
    for limits, answer in (({"read_only": True}, "error"), ({"job": "sim"}, "error"), ({}, "ok")):
        with wire.Peer(server) as peer:
            peer.log_in(client.token(**limits))
            assert peer.call("novel")["type"] == answer


def test_a_readers_suspicion_marks_nothing(server, client):
    put(client)
    with wire.Peer(server) as peer:
        peer.log_in(client.token(read_only=True))
        peer.call("restore", job="sim")
        peer.receive()
        assert peer.call("suspect", path="data", offset=0)["code"] == "bad-digest"
    assert states(client) == {1: "good"}


def test_a_reader_falls_back_from_damage_that_the_server_confirms(server, client, target):
    fill(client, 2)
    (server.job_folder(SIM) / "000002/files/data").write_bytes(b"x")
    assert server.client(token=client.token(read_only=True)).restore("sim", target).number == 1


def test_a_readers_restore_is_logged_but_is_no_resumption(server, client):
    put(client)
    client.start("sim")
    before, reader = client.history("sim"), server.client(token=client.token(read_only=True))
    assert get(reader) == b"state"
    with pytest.raises(NotFound):
        get(reader, "absent")
    with pytest.raises(Denied, match="read-only"):
        put(reader)
    assert client.history("sim") == before
    assert os.listdir(server.job_folder("alice")) == ["sim"]
    assert [each.get("read_only") for each in server.transfers(4)] == [None, "1", "1", "1"]


def test_a_read_only_token_stays_so_under_no_auth(serve):
    server = serve("--no-auth")
    with pytest.raises(Denied, match="read-only"):
        put(server.client(token=server.client().token(read_only=True)))


def test_a_copy_needs_the_right_to_read_its_source_and_to_write_its_job(server, client):
    for job in ("sim", "hidden"):
        put(client, job)
    one_job = server.client(token=client.token(job="sim"))
    for source, job in (("hidden", "sim"), ("sim", "hidden"), ("sim", "new")):
        with pytest.raises(Denied, match="not yours"):
            one_job.copy(source, job, force=True)
    assert [(each.job, each.run, each.newest) for each in client.jobs()] == [
        ("alice/hidden", 0, 1),
        (SIM, 0, 1),
    ]


def test_a_colleagues_copy_leaves_the_source_as_it_was(server, client, tmp_path):
    put(client)
    before, bob = client.history("sim"), server.client("bob")
    (lent := tmp_path / "token").write_text(client.token(job="sim", read_only=True))
    assert bob.copy(SIM, "mine", from_token_file=lent).job == "bob/mine"
    with pytest.raises(Denied, match="not yours"):
        bob.copy("mine", SIM, force=True, from_token_file=lent)
    assert client.history("sim") == before


@lengthy
def test_the_doctor_says_what_a_limited_token_allows(server, client):
    token = client.token(job="sim", read_only=True)
    said = succeeded(server.ckpt("doctor", env={"CKPT_TOKEN": token}))
    assert "you are alice, and may only read alice/sim" in said
