"""`ckpt doctor`."""

import time
from contextlib import closing
from functools import partial

from ...client.config import Config, Endpoint, load_config
from ...client.net.call import ask, ask_items
from ...client.net.probe import throughput
from ...client.net.retry import RetryPolicy
from ...client.net.servers import Servers
from ...config.units import format_size, format_time
from ...model.errors import CheckpointError, Denied, NoSpace
from ...model.fields import Fields
from ...model.names import plural
from ...protocol.tokens import parse_claims
from . import options
from .display import show

_TIMEOUT_SECONDS = 5.0
_MOST_SKEW_SECONDS = 60
_EXPIRES_SOON_SECONDS = 86400
_NEARLY_FULL = 0.9
_OK, _WARNING, _FAILED = "ok", "warning", "failed"


def doctor(arguments: list[str]) -> None:
    parser = options.command(
        "doctor",
        "Check that this host can use the server, and name what recent failures have in common.\n"
        "It looks at the transfers and jobs that you may see, so an admin learns the most.",
        "ckpt doctor",
        "ckpt doctor --since 2h --json",
    )
    parser.add_argument(
        "--since", metavar="TIME", type=options.time_span, default="1d", help="look back (1d)"
    )
    flags = parser.parse_args(arguments)
    timeout = _TIMEOUT_SECONDS if flags.timeout is None else flags.timeout
    config = load_config(flags.server, None, None, None, timeout)
    examiner = Doctor(flags.since)
    for endpoint in config.endpoints:
        examiner.examine(config, endpoint)
    result = {
        "checks": examiner.checks,
        "suspects": examiner.suspects,
        "stuck": [*examiner.stuck.values()],
    }
    lines = (f"{each['state']:<9}{each['check']:<12}{each['detail']}" for each in examiner.checks)
    show(flags, result, lines, is_data=True)
    if examiner.error is not None:
        raise examiner.error


class Doctor:
    def __init__(self, since: float) -> None:
        self.checks: list[Fields] = []
        self.suspects: list[Fields] = []
        self.stuck: dict[str, Fields] = {}
        self.error: CheckpointError | None = None
        self._since = since
        self._server = ""

    def _note(self, check: str, state: str, detail: str) -> None:
        self.checks.append(
            {"server": self._server, "check": check, "state": state, "detail": detail}
        )

    def _fail(self, check: str, error: CheckpointError) -> None:
        self._note(check, _FAILED, str(error))
        self.error = self.error or error

    def examine(self, config: Config, endpoint: Endpoint) -> None:
        self._server = str(endpoint)
        with closing(Servers(config._replace(endpoints=[endpoint]))) as servers:
            try:
                status = self._check_status(servers)
            except Denied as error:
                self._note("reach", _OK, f"{endpoint} answers")
                self._fail("token", error)
                return
            except CheckpointError as error:
                self._fail("reach", error)
                return
            for check, step in (
                ("throughput", partial(self._probe, servers)),
                ("transfers", partial(self._check_transfers, servers, status)),
            ):
                try:
                    step()
                except CheckpointError as error:
                    self._fail(check, error)

    def _check_status(self, servers: Servers) -> Fields:
        ask(servers, {"type": "status"})  # so that connecting is no part of the round trip
        sent = time.time()
        status = ask(servers, {"type": "status"})
        trip = time.time() - sent
        release = f"ckptserver {status['version']}"
        self._note(
            "reach", _OK, f"{self._server} is {release}, and answers in {trip * 1000:.1f} ms"
        )
        self._note("token", *_judge_token(servers.config, status))
        skew = sent + trip / 2 - status["time"]
        gap = f"{format_time(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the server's"
        if abs(skew) - trip / 2 > _MOST_SKEW_SECONDS:
            self._note("clock", _WARNING, f"this host's clock is {gap}; check NTP on both")
        else:
            self._note("clock", _OK, gap if abs(skew) >= 1 else "within a second of the server's")
        return status

    def _probe(self, servers: Servers) -> None:
        # With no retry, since a link that breaks is what the doctor looks for.
        with closing(servers.acquire(RetryPolicy(servers.config.timeout), {})) as connection:
            up, down = (format_size(throughput(connection, up)) for up in (True, False))
        self._note("throughput", _OK, f"{up}/s to the server and {down}/s back, without its disk")

    def _check_transfers(self, servers: Servers, status: Fields) -> None:
        (report,) = ask_items(servers, {"type": "diagnose", "since": self._since})
        self._check_space(status, report)
        self.suspects += report["suspects"]
        self._note("transfers", *_judge_transfers(report, self._since))
        for suspect in report["suspects"]:
            self._note("suspect", _WARNING, _describe_suspect(suspect))
        for job in report["stuck"]:
            if self.stuck.setdefault(job["job"], job) is job:  # servers may share their jobs
                fault = f"{job['job']} has started {job['starts']} times without a new checkpoint"
                self._note("job", _WARNING, f"{fault}; see `ckpt history`")

    def _check_space(self, status: Fields, report: Fields) -> None:
        room, used, quota = report["room_bytes"], report["used_bytes"], status["quota"]
        if not room:
            return self._fail("space", NoSpace("the server's disk has no room; tell its admin"))
        detail = f"room for {format_size(room)} of {format_size(status['total_bytes'])}"
        tight = room < (1 - _NEARLY_FULL) * status["total_bytes"]
        if quota is not None:
            detail += f"; you use {format_size(used)} of your quota of {format_size(quota)}"
            tight |= used > _NEARLY_FULL * quota
        return self._note("space", _WARNING if tight else _OK, detail)


def _judge_token(config: Config, status: Fields) -> tuple[str, str]:
    who = f"you are {status['owner']}{' (admin)' if status['admin'] else ''}"
    if config.token is None:
        return _OK, f"{who}, and need none"
    if (expires := parse_claims(config.token.claims).expires) is None:
        return _OK, who
    left = max(expires - status["time"], 0)
    state = _WARNING if left < _EXPIRES_SOON_SECONDS else _OK
    return state, f"{who}; it expires in {format_time(left)}"


def _judge_transfers(report: Fields, since: float) -> tuple[str, str]:
    failed, total = sum(report["causes"].values()), report["transfers"]
    detail = f"{failed:,} of {plural(total, 'transfer')} failed in the last {format_time(since)}"
    if failed:
        detail += (
            f" ({', '.join(f'{count:,} {cause}' for cause, count in report['causes'].items())})"
        )
    if report["suspects"]:
        return _WARNING, detail
    return _WARNING if 2 * failed > total else _OK, detail + "; nothing stands out" * bool(failed)


def _describe_suspect(suspect: Fields) -> str:
    kind = f"{suspect['among'] or 'transfer'}s"
    return (
        f"{suspect['kind']} {suspect['value']}: {suspect['failed']:,} of {suspect['transfers']:,} "
        f"{kind} failed, most often with {suspect['cause']}, "
        f"against {suspect['others_failed']:,} of the {suspect['others']:,} others"
    )
