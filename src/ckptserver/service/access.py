"""Who is asking, and what they may touch."""

from attrs import define, field, frozen

from ..model.errors import Denied
from ..model.names import Job, parse_job

# The kinds of request that a limited token may send, so a new kind is refused until it is listed.
# `verify` is no mere reading, since it sets and clears the marks of damage.
_FOR_READERS = frozenset(
    {"restore", "list", "history", "jobs", "owners", "status", "diagnose", "probe", "transfers"}
)
_FOR_ONE_JOB = _FOR_READERS | {
    *("store", "copy", "start", "finish", "leave", "overdue", "reject", "pin", "unpin", "verify"),
    *("remove", "remove_empty", "remove_idle", "cancel"),
}


@frozen
class Identity:
    owner: str
    admin: bool = False
    job: str | None = None
    """The name of the only job allowed, if there is such a limit."""
    read_only: bool = False
    token_id: str | None = None

    @property
    def only_job(self) -> str | None:
        return None if self.job is None else f"{self.owner}/{self.job}"

    def may_touch(self, job: Job) -> bool:
        """Whether it may see the job at all."""
        return self.admin or (job.owner == self.owner and self.job in (None, job.name))

    def may_change(self, job: Job) -> bool:
        return self.may_touch(job) and not self.read_only

    def check(self, job: Job) -> None:
        if not self.may_touch(job):
            allowed = self.only_job or f"{self.owner}'s jobs"
            raise Denied(f"{job} is not yours: you may use only {allowed}; check the token")

    def check_request(self, kind: str) -> None:
        """For every request, before it is served. Its jobs are checked where they are used."""
        if self.read_only and kind not in _FOR_READERS:
            raise Denied(f"the token is read-only, so it allows no `{kind}`; use a full token")
        if self.job is not None and kind not in _FOR_ONE_JOB:
            raise Denied(f"the token is only for {self.only_job}, so it allows no `{kind}`")


@define(eq=False)
class Caller:
    """The other end of a connection, as a front door shows it to the service."""

    address: str
    identity: Identity
    platform: dict[str, str] = field(factory=dict)

    @property
    def host(self) -> str:
        return self.platform.get("host") or self.address

    def job(self, name: str | Job) -> Job:
        """The job of this name, if the caller may touch it."""
        self.identity.check(job := parse_job(str(name), self.identity.owner))
        return job
