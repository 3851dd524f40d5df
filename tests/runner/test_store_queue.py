"""Which of the saves that wait is stored, and when."""

import signal
import sys

import pytest

from ckptserver.service import admission, stores
from tests.support.programs import ends_with, hear_line
from tests.support.servers import eventually
from tests.support.wire import logged_in


@pytest.fixture
def jammed(serve, runs, stack, monkeypatch):
    """The peer that holds the server's one store slot."""
    monkeypatch.setattr(admission, "_WINDOW_SECONDS", 1e9)
    monkeypatch.setattr(admission, "_QUANTUM_SECONDS", 1e9)
    monkeypatch.setattr(stores, "SMALL_BYTES", 0)  # a small store needs no slot
    runs.server = serve("--max-stores", 1, "--keep", 9)
    runs.client = runs.server.client()
    holder = stack.enter_context(logged_in(runs.server))
    assert holder.begin_store("holder")["type"] == "ready"
    return holder


@pytest.fixture
def deadlines(monkeypatch):
    """Of each store that has joined the server's queue."""
    seen, enter = [], admission.Admission.enter

    def noting(self, transfer, deadline, *rest, **named):
        seen.append(deadline)
        return enter(self, transfer, deadline, *rest, **named)

    monkeypatch.setattr(admission.Admission, "enter", noting)
    return seen


@pytest.mark.parametrize("last", ["1", "2"])
def test_a_warning_gives_a_queued_store_the_deadline(runs, jammed, deadlines, last):
    saving = "save 2;" if last == "2" else ""
    script = f"""save() {{ echo $1 > new; mv new state; }}
        trap '{saving} exit 1' USR1; save 1; idle"""
    process = runs.start(script, "--watch", "state", "--evict-signal", "USR1")
    eventually(lambda: deadlines)
    process.send_signal(signal.SIGTERM)
    eventually(lambda: any(deadlines))
    assert deadlines[0] is None
    assert jammed.call("commit", files=0, bytes=0)["type"] == "ok"
    assert "was not stored" not in ends_with(process, 99)
    assert runs.stored() == {"state": f"{last}\n"}


def test_a_warning_gives_a_store_that_is_being_retried_the_deadline(runs, deadlines):
    script = "trap 'exit 1' TERM; say up; await down; echo 1 > new; mv new state; idle"
    process = runs.start(script, "--watch", "state")
    runs.hear("up")
    runs.server.stop()
    runs.allow("down")
    hear_line(process, "is being retried")
    process.terminate()
    hear_line(process, "got SIGTERM")
    runs.server.start()
    ends_with(process, 99)
    # An attempt without it may have come first, and been withdrawn.
    assert deadlines[-1] is not None
    assert runs.stored() == {"state": "1\n"}


def test_a_commit_that_waits_keeps_its_label_and_metadata(runs, jammed, deadlines):
    script = """echo 0 > new; mv new state; await queued
        for n in 1 2; do $PYTHON -c "$COMMIT" $n & done; await asked
        echo 3 > new; mv new state; say saved; wait; exit 1"""
    commit = """if True:
        import ckptserver, os, socket, sys
        send = socket.socket.send
        def sending(*given):
            sent = send(*given)
            os.system("echo asked >> $OUTSIDE/said")
            return sent
        socket.socket.send = sending
        ckptserver.commit(label="step-" + sys.argv[1], meta={"n": sys.argv[1]})"""
    process = runs.start(
        script, "--watch", "state", env={"PYTHON": sys.executable, "COMMIT": commit}
    )
    eventually(lambda: deadlines)
    runs.allow("queued")
    runs.hear("asked", 2)
    runs.allow("asked")
    runs.hear("saved")
    assert jammed.call("commit", files=0, bytes=0)["type"] == "ok"
    ends_with(process, 1)
    labelled = {(each.label, each.meta.get("n")) for each in runs.client.list("sim")}
    assert labelled >= {("step-1", "1"), ("step-2", "2")}
    assert runs.stored() == {"state": "3\n"}
