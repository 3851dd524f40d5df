"""What each owner uses, counted as a refusal counts it."""

from collections import defaultdict

from attrs import evolve

from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job
from ...storage.interface import Storage
from ...storage.usage import NOTHING, Usage
from ..access import Identity
from ..space import SpaceAccounts
from ..transfer.reservations import Account


def account_of(space: SpaceAccounts, state: JobState) -> Account:
    return evolve(space.ledger.account(state.job), holdings=space.holdings(state))


def usage_view(account: Account, kept: Usage = NOTHING) -> Fields:
    """What takes room beside the data of checkpoints."""
    return {
        "pending_bytes": account.holdings.pending.data,
        "under_way_bytes": account.written.data,
        "reserved_bytes": (account.reserved - account.written).data,
        "overhead_bytes": (account.settled + account.written + kept).overhead,
    }


class Tally:
    """Give it each job that the identity may see. It adds the uploads of jobs yet to be made."""

    def __init__(self, storage: Storage, space: SpaceAccounts, identity: Identity) -> None:
        self._storage = storage
        self._space = space
        self._identity = identity
        self._jobs: set[Job] = set()
        self._used: dict[str, Usage] = defaultdict(Usage)
        self._counts: dict[str, Fields] = {}

    def add(self, state: JobState) -> None:
        self._jobs.add(state.job)
        counts = self._add(state.job.owner, account_of(self._space, state))
        counts["jobs"] += 1
        counts["checkpoints"] += len(state.checkpoints)

    def _add(self, owner: str, account: Account, kept: Usage = NOTHING) -> Fields:
        counts = self._counts.setdefault(owner, {"jobs": 0, "checkpoints": 0})
        more = {"stored_bytes": account.holdings.stored.data, "broken_bytes": kept.data}
        for name, size in (more | usage_view(account, kept)).items():
            counts[name] = counts.get(name, 0) + size
        self._used[owner] += account.used + kept
        return counts

    def owners(self) -> list[Fields]:
        """Call once, after the last job."""
        identity = self._identity
        for job, account in self._space.ledger.uploading().items():
            if job not in self._jobs and identity.may_touch(job):
                self._add(job.owner, account)
        for owner in self._storage.upload_owners():
            if identity.admin or (owner == identity.owner and identity.job is None):
                self._add(owner, Account(), self._storage.kept_uploads(owner))
        return [
            {"owner": owner, "bytes": self._used[owner].counted, **counts}
            for owner, counts in sorted(self._counts.items())
        ]
