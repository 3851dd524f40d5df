"""The checks of `ckpt doctor`: the way to each server, and what its recent failures share."""

import os
import time
from contextlib import closing
from itertools import groupby

from ..config.units import format_size, format_time
from ..model.blocks import BLOCK_SIZE
from ..model.errors import CheckpointError, Denied, NoSpace, Unavailable
from ..model.fields import Fields
from ..model.limits import MAX_PROBE_BLOCKS
from ..model.names import plural
from ..model.parts import JOINING_ADVICE
from ..protocol import frames
from ..protocol.frames import expect
from ..protocol.requests import Diagnose, Probe, Status
from ..protocol.tokens import parse_claims
from .config import Config
from .net.connection import Connection
from .net.servers import different_stores
from .operations import Operations
from .store.sources import Warn

_MOST_SKEW_SECONDS = 60
_EXPIRES_SOON_SECONDS = 86400
_LONG_ENOUGH_SECONDS = 0.25
_NEARLY_FULL = 0.9
_OK, _WARNING, _FAILED = "ok", "warning", "failed"


class Doctor:
    def __init__(self, since: float) -> None:
        self.checks: list[Fields] = []
        self.suspects: list[Fields] = []
        self.stuck: dict[str, Fields] = {}
        self.overdue: dict[str, Fields] = {}
        self.pending: dict[str, list[Fields]] = {}
        self.error: CheckpointError | None = None
        self._since = since
        self._server = ""
        self._stores: dict[str, str] = {}

    def _note(self, check: str, state: str, detail: str) -> None:
        self.checks.append(
            {"server": self._server, "check": check, "state": state, "detail": detail}
        )

    def _fail(self, check: str, error: CheckpointError) -> None:
        self._note(check, _FAILED, str(error))
        self.error = self.error or error

    def examine(self, config: Config, warn: Warn) -> None:
        for text in config.ignored:
            self._note("settings", _WARNING, text)
        for endpoint in config.endpoints:
            self._server = str(endpoint)
            with closing(
                Operations(config._replace(endpoints=[endpoint], ignored=()), warn)
            ) as ops:
                self._check_server(ops)

    def _check_server(self, ops: Operations) -> None:
        try:
            status = self._check_status(ops)
        except Denied as error:
            self._note("reach", _OK, f"{self._server} answers")
            return self._fail("token", error)
        except CheckpointError as error:
            return self._fail("reach", error)
        self._stores.setdefault(status["store"], self._server)
        if (first := next(iter(self._stores))) != status["store"]:
            self._fail("servers", different_stores(self._stores[first], self._server))
        try:
            self._probe(ops)
        except CheckpointError as error:
            self._fail("throughput", error)
        try:
            return self._check_transfers(ops, status)
        except CheckpointError as error:
            return self._fail("transfers", error)

    def _check_status(self, ops: Operations) -> Fields:
        ops.ask(Status())  # so that connecting is no part of the round trip
        sent = time.time()
        status = ops.ask(Status())
        trip = time.time() - sent
        release = f"ckptserver {status['version']}"
        self._note(
            "reach", _OK, f"{self._server} is {release}, and answers in {trip * 1000:.1f} ms"
        )
        self._note("token", *_judge_token(ops.config, status))
        for trouble in status.get("troubles", ()):
            self._fail("health", Unavailable(f"{trouble['detail']} (on the server)"))
        skew = sent + trip / 2 - status["time"]
        gap = f"{format_time(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the server's"
        if abs(skew) - trip / 2 > _MOST_SKEW_SECONDS:
            self._note("clock", _WARNING, f"this host's clock is {gap}; check NTP on both")
        else:
            self._note("clock", _OK, gap if abs(skew) >= 1 else "within a second of the server's")
        return status

    def _probe(self, ops: Operations) -> None:
        # With no retry, since a link that breaks is what the doctor looks for.
        with closing(ops.servers.acquire(ops.policy(), None)) as connection:
            up, down = (format_size(_throughput(connection, up)) for up in (True, False))
        self._note("throughput", _OK, f"{up}/s to the server and {down}/s back, without its disk")

    def _check_transfers(self, ops: Operations, status: Fields) -> None:
        (report,) = ops.items(Diagnose(since=self._since))
        self._check_space(status, report)
        self.suspects += report["suspects"]
        self._note("transfers", *_judge_transfers(report, report.get("since", self._since)))
        for suspect in report["suspects"]:
            self._note("suspect", _WARNING, describe_suspect(suspect))
        for job in report["stuck"]:
            if self.stuck.setdefault(job["job"], job) is job:  # servers may share their jobs
                fault = f"{job['job']} has started {job['starts']} times without a new checkpoint"
                self._note("job", _WARNING, f"{fault}; see `ckpt history`")
        for job in report.get("overdue", ()):  # an older server does not know
            if self.overdue.setdefault(job["job"], job) is job:
                self._note("job", _WARNING, _describe_overdue(job, status["time"]))
        if (more := report.get("stuck_count", 0) - len(report["stuck"])) > 0:
            self._note("job", _WARNING, f"the same goes for {plural(more, 'other job')}")
        for job, steps in groupby(report.get("pending", ()), lambda step: step["job"]):
            # Servers that share no store have different parts, but that is a failure already.
            if self.pending.setdefault(job, own := [*steps]) is own:
                self._note("parts", _WARNING, _describe_pending(own, status["time"]))

    def _check_space(self, status: Fields, report: Fields) -> None:
        room, used, quota = report["room_bytes"], report["used_bytes"], status["quota"]
        for each in report.get("uploading", ()):
            sent, more = format_size(each["under_way_bytes"]), format_size(each["reserved_bytes"])
            state = _WARNING if each["reserved_bytes"] > room else _OK
            self._note(
                "uploads", state, f"{each['owner']} has {sent} under way, and {more} reserved"
            )
        held = report.get("reserved_bytes")
        beside = f" beside the {format_size(held)} that stores have reserved" if held else ""
        if not room:
            full = f"the server's disk has no room{beside}; tell its admin"
            return self._fail("space", NoSpace(full))
        detail = f"room for {format_size(room)} of {format_size(status['total_bytes'])}{beside}"
        tight = room < (1 - _NEARLY_FULL) * status["total_bytes"]
        if quota is not None:
            detail += f"; you use {format_size(used)} of your quota of {format_size(quota)}"
            tight |= used > _NEARLY_FULL * quota
        return self._note("space", _WARNING if tight else _OK, detail)


def _throughput(connection: Connection, up: bool) -> float:
    """Bytes a second. The probe grows only while it is brief, to spare a slow link."""
    frame, buffer = frames.data_frame(os.urandom(BLOCK_SIZE)), memoryview(bytearray(BLOCK_SIZE))
    blocks = 1
    while True:
        began = time.monotonic()
        connection.queue_message((Probe(up=blocks) if up else Probe(down=blocks)).to_message())
        for _ in range(blocks):
            if up:
                connection.queue(frame)
            else:
                header, _payload = connection.frame()
                connection.payload_into(block := buffer[: header.length])
                frames.check_digest(header, block)
        expect(connection.message(), "ok")
        seconds = time.monotonic() - began
        if seconds >= _LONG_ENOUGH_SECONDS or blocks == MAX_PROBE_BLOCKS:
            return blocks * BLOCK_SIZE / seconds
        blocks = min(4 * blocks, MAX_PROBE_BLOCKS)


def _judge_token(config: Config, status: Fields) -> tuple[str, str]:
    who = f"you are {status['owner']}{' (admin)' if status['admin'] else ''}"
    if config.token is None:
        return _OK, f"{who}, and need none"
    if status.get("read_only") or status.get("only_job"):
        who += f", and may only {'read' if status['read_only'] else 'use'}"
        who += f" {status['only_job']}" if status["only_job"] else ""
    if (expires := parse_claims(config.token.claims).expires) is None:
        return _OK, who
    left = max(expires - status["time"], 0)
    state = _WARNING if left < _EXPIRES_SOON_SECONDS else _OK
    return state, f"{who}; it expires in {format_time(left)}"


def _judge_transfers(report: Fields, since: float) -> tuple[str, str]:
    failed, total = sum(report["causes"].values()), report["transfers"]
    detail = f"{failed:,} of {plural(total, 'transfer')} failed in the last {format_time(since)}"
    if failed:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in report["causes"].items())
        detail += f" ({causes})"
    if report["suspects"]:
        return _WARNING, detail
    return _WARNING if 2 * failed > total else _OK, detail + "; nothing stands out" * bool(failed)


def _describe_overdue(job: Fields, now: float) -> str:
    return (
        f"{job['job']} had gone {format_time(job['seconds'])} without a new checkpoint, "
        f"{format_time(max(now - job['time'], 0))} ago: {job['detail']}"
    )


def _describe_pending(steps: list[Fields], now: float) -> str:
    quiet = format_time(max(now - steps[0]["time"], 0))
    later = f"; later steps wait too, such as {steps[-1]['label']}" * (len(steps) > 1)
    return (
        f"{steps[0]['detail']}, and its latest part came {quiet} ago{later}; "
        f"unless those are on their way, {JOINING_ADVICE}"
    )


def describe_suspect(suspect: Fields) -> str:
    kind = f"{suspect['among'] or 'transfer'}s"
    return (
        f"{suspect['kind']} {suspect['value']}: {suspect['failed']:,} of {suspect['transfers']:,} "
        f"{kind} failed, most often with {suspect['cause']}, "
        f"against {suspect['others_failed']:,} of the {suspect['others']:,} others"
    )
