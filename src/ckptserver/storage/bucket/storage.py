"""The storage interface on a bucket. The spool holds only uploads and a cache."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat

from ...config.settings import Settings
from ...model.errors import Damaged, NotFound
from ...model.job import JobState
from ...model.names import Job
from ...system.periodic import PeriodicTasks
from ..interface import Transition, Upload
from ..local.disk import LocalDisk
from .collector import Collector
from .data.cache import Cache
from .data.reader import BucketData, BucketReader
from .data.upload import BucketUpload
from .data.uploader import UploadedData, Uploader
from .jobs.catalog import Catalog
from .layout import data_folder, key_of
from .leases import Leases
from .pending import PendingGroups
from .watch import WatchedBucket

_PROBE_PAUSE = 1.0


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
        self._disk = disk
        self._pending = PendingGroups(disk, bucket, self.cache, self.leases)
        self.add_pending = self._pending.add
        self.list_pending = self._pending.members
        self.open_pending = self._pending.open
        self.collector = Collector(bucket, self.records, self.leases)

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
            return self._update(job, transition, ())[0]
        assert isinstance(upload, BucketUpload)
        state, taken = self._update(job, transition, [upload.uploaded])
        if taken:
            # If this fails, a restore reads the bucket.
            with suppress(OSError), upload.handing_over() as folder:
                self.cache.adopt(folder, upload.uploaded.data_id)
        return state

    def _update(
        self, job: Job, transition: Transition, data: Sequence[UploadedData]
    ) -> tuple[JobState, bool]:
        """The new state, and whether it names `data`."""
        before, after = self.change(job, transition, data)
        named = after.referenced
        for data_id in before.referenced - named:
            self.cache.drop(data_id)
            self.collector.notice(key_of(job))
        return after.state_of(job), bool(data) and data[0].data_id in named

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

    def commit_pending(
        self, job: Job, group: str, transition: Transition, manifest: bytes | None
    ) -> JobState:
        return self._pending.commit(job, group, manifest, partial(self._update, job, transition))

    def drop_pending(self, job: Job, group: str) -> None:
        if self._pending.drop(job, group):
            self.collector.notice(key_of(job))

    def open_checkpoint(self, job: Job, number: int, part: int | None = None) -> BucketReader:
        ids = self.read(job).data.get(number)
        if ids is None:
            raise NotFound(f"{job} no longer has checkpoint {number}")
        return self._open_data(job, ids, part)

    def _open_data(self, job: Job, ids: tuple[str, ...], part: int | None) -> BucketReader:
        if (index := 0 if part is None else part + 1) >= len(ids):
            raise Damaged("the bucket has no data for it")
        data_id = ids[index]

        def is_kept() -> bool:
            return data_id in self.read(job).referenced

        source = BucketData(self._bucket, data_id, data_folder(key_of(job), data_id), is_kept)
        return BucketReader(
            source, self.cache, self.leases, ids, partial(self._open_data, job, ids)
        )

    def reclaim(self) -> None:
        """The cache gives way to uploads."""
        self.cache.clear()
        self._disk.reclaim()
