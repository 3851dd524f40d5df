"""Clients and servers of both versions work together, and show all that the release's showed."""

from contextlib import ExitStack

import pytest

from tests.system.compat.facts import assert_kept
from tests.system.compat.tap import Tap
from tests.system.compat.users import User, tour
from tests.system.compat.versions import CHECKOUT, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def facts_of_tour(folder, clients, servers, env=(), parts=True):
    """Several servers are a fleet, on the bucket that `env` names."""
    env = dict(env) | {"CKPTSERVER_KEY_FILE": str(folder / "key")}
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(Daemon(each, folder / f"spool{i}", "--quota", "200MiB", env=env))
            for i, each in enumerate(servers)
        ]
        taps = [stack.enter_context(Tap(daemon)) for daemon in daemons]
        addresses, token = [tap.address for tap in taps], daemons[0].admin("token", "alice")
        facts = tour(User(clients, folder / "alice", addresses, token), parts)
        for daemon, tap in zip(daemons, taps, strict=True):
            assert daemon.events("store"), "the tour has passed a server by"
            facts |= daemon.last_facts() | tap.facts
    # On a busy machine any transfer may wait. test_operations.py makes sure that some do.
    return {fact for fact in facts if ".waited" not in fact}


def versions(words, release):
    return [{"old": release, "new": CHECKOUT}[word] for word in words.split("+")]


@pytest.fixture(scope="module")
def on_a_spool(release, tmp_path_factory):
    return facts_of_tour(tmp_path_factory.mktemp("spool"), [release], [release])


@pytest.fixture(scope="module")
def on_a_fleet(release, tmp_path_factory, new_bucket):
    return facts_of_tour(tmp_path_factory.mktemp("fleet"), [release], [release] * 2, new_bucket())


@pytest.mark.parametrize(("client", "server"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_one_server(release, on_a_spool, tmp_path, client, server):
    facts = facts_of_tour(tmp_path, versions(client, release), versions(server, release))
    assert_kept(on_a_spool, facts)


@pytest.mark.parametrize(("clients", "servers"), [("new", "old+old"), ("old", "new+new")])
def test_a_fleet(release, on_a_fleet, tmp_path, new_bucket, clients, servers):
    clients, servers = versions(clients, release), versions(servers, release)
    assert_kept(on_a_fleet, facts_of_tour(tmp_path, clients, servers, new_bucket()))


def test_a_fleet_of_both_versions_works_until_it_is_given_parts(release, tmp_path, new_bucket):
    """test_fleet_upgrade.py goes on from there."""
    both = versions("old+new", release)
    for name in ("old", "both"):
        (tmp_path / name).mkdir()
    before = facts_of_tour(tmp_path / "old", [release], [release] * 2, new_bucket(), parts=False)
    assert_kept(before, facts_of_tour(tmp_path / "both", both, both, new_bucket(), parts=False))
