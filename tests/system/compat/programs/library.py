"""A user's program. It prints facts about the library, as a JSON list.

With no argument, they are about the names in `__all__`. With a prefix for its jobs' names, it makes
every call of both clients, checks the results, and describes the objects that they return.
"""

import inspect
import json
import random
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import trio

import ckptserver

PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__"}
# Only a client makes these, so their constructors are private.
HANDED_OUT = {"Upload", "Checkpoint"}
DATA = random.Random(0).randbytes(3 << 19)
facts = set()


def describe_call(where, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is written in C
        return
    facts.add(f"{where}() is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}")
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.kind != each.KEYWORD_ONLY:
            facts.add(f"{where}() takes {each.name} in position {position}")
        if each.kind != each.POSITIONAL_ONLY:
            facts.add(f"{where}() takes {each.name} by name")
        if each.default is each.empty:
            facts.add(f"{where}() requires {each.name}")
        else:
            facts.add(f"{where}() has a default for {each.name}")
            if each.default:
                facts.add(f"{where}() has {each.name} = {each.default!r}")


def describe(where, thing):
    kind = thing if isinstance(thing, type) else type(thing)
    for base in kind.__mro__:
        exported = base.__name__ in ckptserver.__all__
        if exported or base.__module__ in ("builtins", "io", "_io"):
            facts.add(f"{where} is a {base.__name__}")
    for name in dir(thing):
        if name in PROTOCOLS:
            facts.add(f"{where}.{name}")
        elif not name.startswith("_"):
            facts.add(f"{where}.{name}")
            if inspect.isroutine(member := getattr(thing, name, None)):
                describe_call(f"{where}.{name}", member)
            elif issubclass(kind, Exception) and isinstance(member, int | str):
                facts.add(f"{where}.{name} = {member!r}")
            elif type(member) in (bool, int, str, list, dict):
                facts.add(f"{where}.{name} is {type(member).__name__}")
    return thing


def describe_names():
    for name in ckptserver.__all__:
        facts.add(f"ckptserver.{name}")
        thing = getattr(ckptserver, name)
        if isinstance(thing, type):
            describe(name, thing)
        if callable(thing) and name not in HANDED_OUT:
            describe_call(name, thing)


async def done(result):
    return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def entered(where, manager):
    """`with` or `async with`, whichever it takes."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_context if hasattr(manager, "__enter__") else stack.enter_async_context
        yield describe(where, await done(enter(manager)))


async def use(kind, job):
    async def call(method, *arguments, **options):
        result = await done(getattr(client, method)(*arguments, **options))
        for each in [result, *result] if isinstance(result, list) else [result]:
            describe(f"{kind}.{method}()", each)
        return result

    async def fails(error, method, *arguments, **options):
        try:
            await call(method, *arguments, **options)
        except error as raised:
            describe(f"{error.__name__} from {kind}.{method}()", raised)
        else:
            raise AssertionError(f"{method} did not raise {error.__name__}")

    (source := Path(job, "source")).mkdir(parents=True)
    (source / "data").write_bytes(DATA)
    async with entered(kind, getattr(ckptserver, kind)(on_warning=lambda text: None)) as client:
        await fails(ckptserver.NotFound, "restore", job)
        await fails(ckptserver.Denied, "list", "bob/sim")
        await fails(ckptserver.Invalid, "list", "")
        run = await call("start", job, key="first")
        assert (run.job, run.number, run.resume_from) == (f"alice/{job}", 1, None)
        about = {"label": "one", "meta": {"k": "v"}, "require": ["solver=1"], "deadline": "60s"}
        stored = await call("store", job, [f"{source}/."], run=1, **about)
        assert (stored.number, stored.files, stored.bytes) == (1, 1, len(DATA))
        await fails(ckptserver.Incompatible, "restore", job, f"{job}/target")
        restored = await call("restore", job, f"{job}/target", require=["solver=1"], exact=True)
        assert (restored.number, restored.label, restored.meta) == (1, "one", {"k": "v"})
        assert Path(job, "target/data").read_bytes() == DATA

        seen = []
        upload = client.upload(job, size=len(DATA), compress=True, progress=seen.append)
        async with (
            entered(f"{kind}.upload()", upload) as upload,
            entered(f"{kind}.upload().open()", upload.open("model/data")) as file,
        ):
            await done(file.write(DATA))
        assert describe(f"{kind}.upload().result", upload.result).number == 2
        facts.update(f"progress.{name}" for name in dir(seen[-1]) if not name.startswith("_"))
        async with (
            entered(f"{kind}.checkpoint()", client.checkpoint(job, compress=True)) as saved,
            entered(f"{kind}.checkpoint().open()", saved.open("model/data")) as file,
        ):
            assert (saved.number, list(saved.names)) == (2, ["model/data"])
            await done(file.seek(5))
            assert await done(file.read()) == DATA[5:]

        assert (await call("reject", job, number=2)).state == "rejected"
        assert (await call("start", job)).resume_from == 1
        await fails(ckptserver.Superseded, "store", job, source, run=1)
        assert (await call("reject", job, number=2, undo=True)).state == "good"
        assert [each.state for each in await call("verify", job)] == ["good", "good"]
        assert await call("remove", job, number=1) == f"alice/{job}"
        assert [each.number for each in await call("list", job)] == [2]
        if "no-parts" not in sys.argv:
            parts = [await call("store", job, source, part=(i, 2), label="all") for i in (0, 1)]
            assert [each.number for each in parts] == [None, 3]
            assert (await call("restore", job, f"{job}/part", part=1)).bytes == len(DATA)
        assert (await call("finish", job, run=2)).state == "finished"
        await fails(ckptserver.Finished, "start", job)
        assert [each.ending for each in await call("history", job)] == ["replaced", "finished"]
        assert f"alice/{job}" in [each.job for each in await call("jobs")]
        assert await call("remove_idle", "1d", dry_run=True) == []
        status = await call("status", owners=True)
        assert [each["owner"] for each in status["owners"]] == ["alice"]
        facts.update(f"{kind}.status()[{key}]" for key in status)


if sys.argv[1:]:
    for kind in ("Client", "AsyncClient"):
        trio.run(use, kind, f"{sys.argv[1]}-{kind}")
else:
    describe_names()
print(json.dumps(sorted(facts)))
