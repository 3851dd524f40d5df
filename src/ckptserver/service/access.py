"""Who is asking, and what they may touch."""

from attrs import define, field, frozen

from ..model.errors import Denied
from ..model.names import Job, parse_job


@frozen
class Identity:
    owner: str
    admin: bool = False
    job: str | None = None
    """The name of the only job allowed, if there is such a limit."""

    def may_touch(self, job: Job) -> bool:
        return self.admin or (job.owner == self.owner and self.job in (None, job.name))

    def check(self, job: Job) -> None:
        if not self.may_touch(job):
            allowed = f"{self.owner}'s jobs" if self.job is None else f"{self.owner}/{self.job}"
            raise Denied(f"{job} is not yours: you may use only {allowed}; check the token")


@define(eq=False)
class Caller:
    """The other end of a connection, as a front door shows it to the service."""

    address: str
    identity: Identity
    platform: dict[str, str] = field(factory=dict)

    def job(self, name: str | Job) -> Job:
        """The job of this name, if the caller may touch it."""
        self.identity.check(job := parse_job(str(name), self.identity.owner))
        return job
