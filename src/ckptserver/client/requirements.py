"""Comparing the platform that made a checkpoint with the one that restores it."""

from collections.abc import Iterable

from ..model.errors import Incompatible, Invalid
from ..model.limits import MAX_PLATFORM_BYTES
from ..model.names import check_pairs
from ..system.platform import this_platform
from .results import CheckpointInfo

_WORTH_A_WARNING = ("os", "kernel", "arch", "libc")


def parse_requirements(items: Iterable[str] | str) -> dict[str, str]:
    """Each item is a key of the platform, which stands for its value here, or `KEY=VALUE`."""
    platform, pairs = this_platform(), {}
    for item in [items] if isinstance(items, str) else items:
        key, has_value, value = item.partition("=")
        if not has_value and key not in platform:
            raise Invalid(
                f"cannot require {item!r}; give KEY=VALUE or one of {', '.join(platform)}"
            )
        pairs[key] = value if has_value else platform[key]
    return check_pairs("requirement", pairs, MAX_PLATFORM_BYTES)


def compare_platforms(saved: CheckpointInfo, stated: dict[str, str], force: bool) -> str | None:
    """A warning about the differences, if there are any. Raises Incompatible for required ones.

    `stated` is what the restorer itself requires, or declares of its program.
    """
    here, there = this_platform() | stated, saved.platform | saved.require

    def differences(keys: Iterable[str]) -> str:
        return ", ".join(
            f"{key} {there.get(key, 'unstated')} (here {here.get(key, 'unstated')})"
            for key in dict.fromkeys(keys)
            if there.get(key) != here.get(key)
        )

    which, required = f"checkpoint {saved.number} of {saved.job}", [*saved.require, *stated]
    if not force and (unmet := differences(required)):
        raise Incompatible(
            f"{which} has {unmet}; run on a matching node, state a value with "
            "--require KEY=VALUE, or override with --force"
        )
    noted = differences([*required, *(key for key in _WORTH_A_WARNING if key in there)])
    return f"{which} was made with {noted}" if noted else None
