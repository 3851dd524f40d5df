"""How much work each scenario does."""

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Sizes:
    big_file: int
    cut_file: int
    remote_file: int
    small_files: int
    unsynced: int
    many_files: int
    many_jobs: int
    many_parts: int
    part_file: int
    storm_jobs: int
    storm_file: int
    rate_seconds: float
    model_width: int
    training_state: int


FULL = Sizes(
    big_file=GIB,
    cut_file=256 * MIB,
    remote_file=512 * MIB,
    small_files=3000,
    unsynced=512 * MIB,
    many_files=200_000,
    many_jobs=100_000,
    many_parts=4096,
    part_file=6 * MIB,
    storm_jobs=200,
    storm_file=8 * MIB,
    rate_seconds=2,
    model_width=512,
    training_state=512 * MIB,
)
QUICK = Sizes(
    big_file=40 * MIB,
    cut_file=40 * MIB,
    remote_file=40 * MIB,
    small_files=200,
    unsynced=32 * MIB,
    many_files=2000,
    many_jobs=1000,
    many_parts=128,
    part_file=MIB,
    storm_jobs=20,
    storm_file=4 * MIB,
    rate_seconds=0.3,
    model_width=128,
    training_state=32 * MIB,
)


def in_words(size: int) -> str:
    unit, name = next(
        pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if size >= pair[0]
    )
    return f"{size / unit:g} {name}"
