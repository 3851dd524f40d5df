"""Files past two gibibytes on the old wire."""

import pytest
from xxhash import xxh3_128

from tests.support.shadow import NAME, TMP, UNKNOWN_SIZE, Shadow, read_all
from tests.support.trees import MIB


def send_mostly_zeros(job, size):
    """Each block that is not zeros tells its place. Gives the digest."""
    digest, zeros = xxh3_128(), bytes(MIB)
    for at in range(0, size, MIB):
        block = at.to_bytes(8) * (MIB // 8) if at % (256 * MIB) == 0 or size - at <= MIB else zeros
        job.sendall(block := block[: size - at])
        digest.update(block)
    return digest.digest()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("bits", "size"), [(32, (2 << 30) + 5), (64, (4 << 30) - 2)])
def test_sizes_between_two_and_four_gibibytes_work(spawn, host, bits, size):
    server, shadow = spawn("--condor", host), Shadow(host, bits)
    job = shadow.ask_store(TMP, size).connect()
    sent = send_mostly_zeros(job, size)
    assert (read_all(job), shadow.rename()) == (size.to_bytes(4), 0)
    grant, digest = shadow.ask_restore(NAME), xxh3_128()
    with grant.connect() as job:
        while block := job.recv(MIB):
            digest.update(block)
    assert (grant.size, digest.digest()) == (size, sent)
    lines = [(line["kind"], line["bytes"]) for line in server.transfers(2)]
    assert lines == [("R S", size), ("S S", size)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_stream_of_four_gibibytes_is_not_committed(spawn, shadow, host):
    server = spawn("--condor", host)
    shadow.checkpoint(b"good")
    with shadow.ask_store(TMP, UNKNOWN_SIZE).connect() as job:
        send_mostly_zeros(job, 4 << 30)
    assert (shadow.rename(), shadow.restore()) == (None, b"good")
    assert server.transfers()[1]["cause"] == "limit"
