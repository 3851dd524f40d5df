"""A restore compares its platform with the one that stored."""

import os

import pytest

import ckptserver
from ckptserver import Incompatible, Invalid
from ckptserver.system.platform import this_platform
from tests.support.commands import assert_fails, succeeded
from tests.support.platforms import elsewhere
from tests.support.spools import get, put


def restore_warnings(server, **options):
    warnings = []
    assert get(server.client(on_warning=warnings.append), **options) == b"state"
    return warnings


def test_checkpoints_and_transfers_record_the_platform(server, client):
    put(client)
    platform, system = client.list("sim")[0].platform, os.uname()
    assert platform.keys() == {"host", "os", "kernel", "arch", "libc", "client"}
    real = system.nodename, system.release, system.machine, ckptserver.__version__
    assert tuple(platform[key] for key in ("host", "kernel", "arch", "client")) == real
    assert platform.items() <= server.transfers(1)[0].items()


@pytest.mark.parametrize("key", ["os", "kernel", "arch", "libc", "host", "client"])
def test_a_difference_warns_if_it_matters_and_is_an_error_if_either_side_requires_it(server, key):
    with elsewhere(server, **{key: "other"}) as there:
        put(there, label="plain"), put(there, label="strict", require=[key])
    difference = f"{key} other (here {this_platform()[key]})"
    warnings = restore_warnings(server, label="plain")
    assert [difference in each for each in warnings] == [True] * (key not in ("host", "client"))
    for options in ({"label": "strict"}, {"label": "plain", "require": [key]}):
        with pytest.raises(Incompatible) as refusal:
            get(server.client(), **options)
        assert difference in str(refusal.value)
        assert difference in restore_warnings(server, force=True, **options)[0]


def test_the_same_platform_meets_every_requirement_in_silence(server, client):
    put(client, require=list(this_platform()))
    assert restore_warnings(server) == []


@pytest.mark.parametrize(
    ("stored", "stated"), [(["solver=4"], []), ([], ["solver=4"]), (["solver=4"], ["solver=5"])]
)
def test_a_fact_of_ones_own_must_be_stated_alike_on_both_sides(server, client, stored, stated):
    put(client, require=stored)
    with pytest.raises(Incompatible, match="solver"):
        get(client, require=stated)
    assert restore_warnings(server, require=stored) == []


@pytest.mark.parametrize("item", ["solver", "", "=4"])
def test_a_requirement_that_means_nothing_is_refused(client, item):
    with pytest.raises(Invalid):
        put(client, require=[item])


def test_ckpt_exits_10_untouched_and_on_record_and_force_only_warns(server, client, target):
    put(client)
    with elsewhere(server, arch="vax") as there:
        put(there, require=["arch"])
    assert_fails(server.ckpt("restore", "sim", "--to", target), 10, "arch vax", "--force")
    assert not target.exists()
    assert server.transfers(3)[2]["cause"] == "incompatible"
    forced = server.ckpt("cat", "sim", "--force")
    assert succeeded(forced) == "state"
    assert "warning: checkpoint 2 of alice/sim was made with arch vax" in forced.stderr


def test_each_part_is_compared_with_the_host_that_stored_it(server, client):
    put(client, label="a", part=(0, 2), require=["arch"])
    with elsewhere(server, arch="vax") as there:
        put(there, label="a", part=(1, 2), require=["arch"])
    assert restore_warnings(server, part=0) == []
    with pytest.raises(Incompatible):
        get(client, part=1)
