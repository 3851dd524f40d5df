"""What each owner may store."""

from collections.abc import Mapping

from attrs import define


@define
class Quotas:
    """The only settings that change while the daemon runs. None stands for no limit."""

    general: int | None
    by_owner: Mapping[str, int | None]

    def of(self, owner: str) -> int | None:
        return self.by_owner.get(owner, self.general)
