"""The transfer plug-in when all goes well: checkpoints, inputs, outputs and tokens."""

import os
import subprocess
import sys

import pytest
import trustme

from ckptserver.config.classad import parse_lines
from ckptserver.integrations.htcondor import transfer
from tests.integrations.htcondor.calls import JOB, JOB_ID, RESERVED, Starter, labels
from tests.support.commands import succeeded
from tests.support.servers import BIN
from tests.support.trees import MIB, contents, make_tree, noise

NAMES = ["a b", "a#b", "größe", "a%20b", 'a"b', "a\nb", "\udcff", "-a", f"{JOB_ID}/0001/a", "s/t/u"]


def test_the_installed_commands_describe_store_restore_and_clean_up(starter, client):
    def run(slot, name, *arguments):
        how = {"cwd": slot.sandbox, "env": os.environ | slot.env, "capture_output": True}
        return succeeded(subprocess.run([BIN / f"ckpt-condor-{name}", *arguments], **how))

    first, second = starter(), starter()
    described = parse_lines(run(first, "plugin", "-classad"))
    assert described.pop("pluginversion")
    assert described == {
        "multiplefilesupport": True,
        "plugintype": b"FileTransfer",
        "supportedmethods": b"ckpt,ckpts",
        "protocolversion": 2,
    }
    make_tree(first.sandbox, {"a": "12"})
    [(url, _)] = files = first.checkpoint_files("0000", ["a"])
    run(first, "plugin", *first.prepare(files, "-upload"))
    run(second, "plugin", *second.prepare(files))
    assert contents(second.sandbox) == {"a": b"12"}
    for slot in (first, second):
        assert slot.outcome(0).ads == [
            {
                "transferurl": url.encode(),
                "transferfilename": bytes(slot.sandbox / "a"),
                "transferprotocol": b"ckpt",
                "transfertotalbytes": 2,
                "transfersuccess": True,
            }
        ]
    assert (first.outside / "out").stat().st_size == len(RESERVED)
    run(first, "cleanup", "-from", url.removesuffix("/a"), "-delete", "a")
    assert client.jobs() == []


def test_the_plug_ins_import_nothing_slow():
    code = "import sys, ckptserver.cli.htcondor; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    slow = {"trio", "structlog", "prometheus_client", "attrs", "logging", "ssl"}
    assert slow.isdisjoint(succeeded(loaded).split())


def test_one_call_is_one_checkpoint_and_odd_names_and_execute_bits_survive(starter, client):
    files = {name: os.fsencode(name) for name in NAMES} | {"big": noise(2 * MIB + 1), "empty": b""}
    first, second = starter(), starter(ap=None, ep=None)
    make_tree(first.sandbox, files)
    (first.sandbox / "s/t/u").chmod(0o750)
    (first.sandbox / "link").symlink_to("a b")
    files["link"] = files["a b"]
    assert first.transfer(first.checkpoint_files("0007", files), "-upload").status == 0
    assert [(each.label, each.files) for each in client.list(JOB)] == [("0007", len(files))]

    second.destination += "/"
    outcome = second.download("0007", files)
    assert (outcome.status, outcome.successes) == (0, [True] * len(files))
    assert [ad["transfertotalbytes"] for ad in outcome.ads] == [*map(len, files.values())]
    assert contents(second.sandbox) == files
    assert (second.sandbox / "s/t/u").stat().st_mode & 0o777 == 0o750
    assert not list(second.sandbox.glob(".*"))


@pytest.mark.parametrize("ap", ["25.14.1", None])
def test_a_name_that_htcondor_garbles_is_taken_from_the_url(starter, ap):
    files = {"s/a?1": b"1", "s/a?2": b"2", "b\\c": b"3"}
    starter().upload("0000", files)
    slot = starter(ap=ap)
    urls = [url for url, _ in slot.checkpoint_files("0000", files)]
    assert slot.transfer(zip(urls, ["s/a", "s/a", "c"], strict=True)).status == 0
    assert contents(slot.sandbox) == files


def test_the_jobs_own_id_finds_its_checkpoint_wherever_the_destination_leads(starter, client):
    slot = starter()
    make_tree(slot.outside, {"JOB": 'GlobalJobId = "ap#1.0"', "sandbox/a": "1"})
    slot.transfer([(f"{slot.destination}/sim_1.5_2/2026/ap_1.0/0003/a", "a")], "-upload")
    assert [each.label for each in client.list("alice/sim_1.5_2/2026/ap_1.0")] == ["0003"]


def test_ckpts_urls_use_tls(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    both.write_to_path(pem := tmp_path / "pem")
    server = serve("--tls-cert", pem, "--tls-key", pem)
    slot = Starter(tmp_path, server.address, server.token())
    slot.destination = f"ckpts://{server.address}/alice"
    slot.env["CKPT_CA_FILE"] = str(tmp_path / "ca")
    assert slot.upload("0000", {"a": "1"}).successes == [True]
    assert slot.download("0000", ["a"]).successes == [True]
    assert slot.clean_up("0000") == 0


def test_keep_does_not_apply_and_each_label_gives_its_own_files(starter, client):
    written = ["0000", "0001", "0002", "9999", "10000"]
    for label in written:
        starter().upload(label, {"a": label})
    assert labels(client) == written
    assert [each.run for each in client.list(JOB)] == [1, 2, 3, 4, 5]
    assert (slot := starter()).download("0000", ["a"]).status == 0
    assert contents(slot.sandbox) == {"a": b"0000"}


def test_only_the_changed_blocks_of_a_checkpoint_travel(starter, server):
    for label, tail in (("0000", b"a"), ("0001", b"b")):
        starter().upload(label, {"a": noise(MIB) + tail})
    assert [line["bytes"] for line in server.transfers(2)] == [MIB + 1, 1]


def test_plugin_data_and_a_file_that_is_listed_twice_do_no_harm(starter, client):
    slot = starter()
    make_tree(slot.sandbox, {"a": "1"})
    arguments = slot.prepare(slot.checkpoint_files("0000", ["a", "a"]), "-upload")
    data = b'PluginData = [ Url = "ckpt://x/y"; n = { 1, 2 } ]'
    requests = arguments[1].read_bytes().replace(b" ]", b"; " + data + b" ]")
    arguments[1].write_bytes(b"[ " + data + b" ]" + requests)
    assert slot.run(arguments).successes == [True, True]
    assert [each.files for each in client.list(JOB)] == [1]


def test_a_restore_call_brings_ordinary_inputs_too(starter, client, tree):
    starter().upload("0000", {"state": "own"})
    client.store("data", tree({"set/a": "older"}))
    client.store("data", tree({"set/a": "A", "set/b": "B", "unwanted": "U"}))
    client.store("alice/data/more", tree({"c": "C"}))
    client.store("alice/ap_2.0_5", tree({"sub/d?": "D"}), label="0003")
    slot = starter()
    inputs = {"data/set/a": "a", "data/set/b": "b", "data/more/c": "c", "ap_2.0_5/0003/sub/d?": "d"}
    files = [(f"{slot.destination}/{path}", name) for path, name in inputs.items()]
    files += [(files[0][0], "again"), *slot.checkpoint_files("0000", ["state"])]
    assert slot.transfer(files).successes == [True] * 6
    wanted = {"a": b"A", "b": b"B", "c": b"C", "d": b"D", "again": b"A", "state": b"own"}
    assert contents(slot.sandbox) == wanted


def test_the_inputs_of_one_job_come_from_one_checkpoint(starter, client, tree, monkeypatch):
    def fetch_and_store(*arguments, fetch=transfer.fetch):
        number = fetch(*arguments)
        client.store("data", tree({"a/f": "2", "b/f": "2"}))
        return number

    client.store("data", tree({"a/f": "1", "b/f": "1"}))
    monkeypatch.setattr(transfer, "fetch", fetch_and_store)
    slot = starter()
    assert slot.transfer([(f"{slot.destination}/data/{n}/f", n) for n in "ab"]).status == 0
    assert contents(slot.sandbox) == {"a": b"1", "b": b"1"}


def test_a_token_for_one_job_is_enough_to_read_its_folders(starter, server, client, tree):
    client.store("data", tree({"set/a": "A"}))
    slot = starter()
    slot.env["CKPT_TOKEN"] = server.token(job="data")
    assert slot.transfer([(f"{slot.destination}/data/set/a", "a")]).status == 0
    assert slot.transfer([(f"{slot.destination}/other/set/a", "a")]).status == 5


def test_jobs_that_share_an_output_destination_all_keep_their_output(starter, client, target):
    for index in range(4):
        slot = starter()
        make_tree(slot.sandbox, {"sub/result": str(index), "_condor_stdout": "said"})
        url = f"{slot.destination}/results/1"
        files = [(f"{url}/sub/result", "sub/result"), (f"{url}/out", "_condor_stdout")]
        assert slot.transfer(files, "-upload").status == 0
    assert len(client.list("alice/results/1")) == 4
    client.restore("alice/results/1", target, number=1)
    assert contents(target) == {"sub/result": b"0", "out": b"said"}


@pytest.mark.parametrize("names", [["d"], ["d", "d/e/a"], ["d/e/a", "d/e", "d"]])
def test_an_output_that_is_a_folder_is_stored_with_its_contents(starter, client, target, names):
    slot = starter()
    make_tree(slot.sandbox, files := {"d/e/a": b"1", "d/b": b"2"})
    outputs = [(f"{slot.destination}/results/{name}", name) for name in names]
    assert slot.transfer(outputs, "-upload").successes == [True] * len(names)
    client.restore("results", target)
    assert contents(target) == files


def test_the_token_comes_from_the_credentials_then_the_sandbox_then_ckpts_places(starter, server):
    slot, alice, bob = starter(), server.token(), server.token("bob")
    del slot.env["CKPT_TOKEN"]
    slot.env |= {"HOME": str(slot.outside), "_CONDOR_CREDS": str(slot.outside)}
    for place in (".config/ckptserver/token", "sandbox/ckpt.token", "ckpt.use"):
        for token, status in ((alice, 0), (bob, 5)):
            make_tree(slot.outside, {place: f"{token}\r\n"})
            assert slot.upload("0000", {"a": "1"}).status == status, place
