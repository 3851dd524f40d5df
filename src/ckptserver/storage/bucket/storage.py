"""The storage interface on a bucket. The spool holds only uploads and a cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import repeat

from ...config.settings import Settings
from ...model.errors import CheckpointError, Damaged, NotFound
from ...model.job import JobState
from ...model.names import Job
from ...system.periodic import PeriodicTasks
from ..interface import Transition, Upload
from ..local.disk import LocalDisk
from .bucket import NotWritten
from .collector import Collector
from .data.cache import Cache
from .data.reader import BucketData, BucketReader
from .data.upload import BucketUpload
from .data.uploader import UploadedData, Uploader
from .jobs import index
from .jobs.catalog import Catalog
from .jobs.records import JobObject
from .layout import data_folder, key_of
from .leases import Leases
from .parts.cached import CachedParts
from .parts.groups import BucketGroups
from .parts.members import Members
from .watch import WatchedBucket

_PROBE_PAUSE = 1.0


@contextmanager
def _unless_removed(job: Job, is_kept: Callable[[], bool]) -> Iterator[None]:
    try:
        yield
    except Damaged:
        if is_kept():
            raise
        raise NotFound(f"the checkpoint of {job} has just been removed") from None


class BucketStorage(Catalog):
    def __init__(self, bucket: WatchedBucket, disk: LocalDisk, settings: Settings) -> None:
        super().__init__(bucket)
        self.store_id = bucket.store_id
        self.cache = Cache(disk, settings.cache_size)
        self.leases = Leases(bucket, settings.collect_after)
        self.space = disk.space
        self.drop_uploads = disk.drop_uploads
        self.kept_uploads = disk.kept_uploads
        self.upload_owners = disk.upload_owners
        self.takes_turn = bucket.takes_turn
        self._disk = disk
        members = Members(bucket)
        self.collector = Collector(bucket, self.records, members, self.leases)
        self.cached_parts = CachedParts(self.cache)
        self.pending = BucketGroups(self, bucket, members, disk)

    def start(self, tasks: PeriodicTasks, collecting: bool) -> None:
        """Begin the work in the background. Only with `collecting` does that delete any data."""
        pause = min(_PROBE_PAUSE, self.leases.lifetime / 4)
        tasks.start("watching the bucket", repeat(pause), self._bucket.probe)
        self.leases.keep_renewing(tasks)
        if collecting:
            collect = partial(self.collector.collect, tasks.on_error)
            tasks.start("collecting", repeat(self.leases.lifetime / 8), collect)

    @property
    def outage(self) -> str | None:
        return self._bucket.outage and "the bucket is unavailable"

    def update(self, job: Job, transition: Transition, upload: Upload | None = None) -> JobState:
        if upload is None:
            return self.change(job, transition)[1].state_of(job)
        assert isinstance(upload, BucketUpload)
        with self.first_naming(job, upload.uploaded):
            _, after = self.change(job, transition, [upload.uploaded])
        if upload.uploaded.data_id in after.referenced:
            self.keep_copy(upload)
        return after.state_of(job)

    @contextmanager
    def first_naming(self, job: Job, data: UploadedData) -> Iterator[None]:
        """Around the write that first names the data. If a full bucket declines it, the data goes.

        Packs that are sent together all pass the quota's check, and may leave the bucket over it.
        It would then decline every write for good, even the collector's mark.
        """
        try:
            yield
        except NotWritten:
            folder = data_folder(key_of(job), data.data_id)
            with suppress(CheckpointError):
                self._bucket.delete([f"{folder}/{name}" for name in data.sizes])
            raise

    def keep_copy(self, upload: BucketUpload) -> None:
        # If this fails, a restore reads the bucket.
        with suppress(OSError), upload.handing_over() as folder:
            self.cache.adopt(folder, upload.uploaded.data_id)

    def _follow(self, job: Job, before: JobObject, after: JobObject) -> None:
        for data_id in before.referenced - after.referenced:
            self.cache.drop(data_id)
            self.collector.notice(key_of(job))
        self.cached_parts.drop_stale(after.state_of(job))

    def claim_upload(self, job: Job, upload_id: str) -> BucketUpload:
        claim = self._disk.claim_folder(job, upload_id)
        uploader = Uploader(self._bucket, job, claim.folder)
        self.leases.hold(uploader.uploaded.data_id)

        def release(keep: bool, handed_over: bool) -> None:
            self.leases.release(uploader.uploaded.data_id)
            if uploader.uploaded.sizes and not handed_over:
                self.collector.notice(key_of(job))
            claim.release(keep, handed_over)

        return BucketUpload(claim._replace(release=release), uploader)

    def open_checkpoint(self, job: Job, number: int, part: int | None = None) -> BucketReader:
        stored = self.read(job)
        if (ids := stored.data.get(number)) is None:
            raise NotFound(f"{job} no longer has checkpoint {number}")

        def is_kept() -> bool:
            return ids[0] in self.read(job).referenced

        if part is None and set(ids) & set(stored.indexed):
            with _unless_removed(job, is_kept):  # afresh, so that `verify` finds its loss
                index.read(self._bucket, key_of(job), ids[0])
        reader = self.open_data(job, ids, is_kept, part)
        if part is not None:
            self.cached_parts.note(stored.state_of(job), reader.summary, part, reader.data_id)
        return reader

    def open_data(
        self, job: Job, ids: tuple[str, ...], is_kept: Callable[[], bool], part: int | None = None
    ) -> BucketReader:
        """A lease on the checkpoint's `ids` also covers the parts that its index names."""
        if not ids:
            raise Damaged("the bucket has no data for it")
        data_id = ids[0] if part is None else self._part_id(job, ids, is_kept, part)
        source = BucketData(self._bucket, data_id, data_folder(key_of(job), data_id), is_kept)
        open_part = partial(self.open_data, job, ids, is_kept)
        return BucketReader(source, self.cache, self.leases, ids, open_part)

    def _part_id(
        self, job: Job, ids: tuple[str, ...], is_kept: Callable[[], bool], part: int
    ) -> str:
        with _unless_removed(job, is_kept):
            parts = ids[1:] or index.remembered(self._bucket, key_of(job), ids[0])
        if part >= len(parts):
            raise Damaged("the bucket has no data for it")
        return parts[part]

    def reclaim(self) -> None:
        """The cache gives way to uploads."""
        self.cache.clear()
        self._disk.reclaim()
