"""The storage interface on a bucket. The spool holds only uploads and a cache."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from ...config.settings import Settings
from ...model.errors import Damaged, NotFound
from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job
from ..interface import Pending, Reader, Space, Transition, Upload
from ..spool.storage import Spool
from .collector import Collector
from .data.cache import Cache
from .data.reader import BucketData, BucketReader
from .data.upload import BucketUpload
from .data.uploader import UploadedData, Uploader, Workers
from .jobs.catalog import Catalog
from .jobs.records import state_of
from .layout import data_folder, key_of
from .leases import Leases
from .pending import PendingGroups
from .s3 import Bucket


class BucketStorage:
    def __init__(self, bucket: Bucket, store_id: str, spool: Spool, settings: Settings) -> None:
        self.store_id = store_id
        self.bucket = bucket
        self.grace = settings.collect_after
        limit = spool.space().total // 2 if settings.cache_size is None else settings.cache_size
        self.cache = Cache(spool.layout.cache, spool.trash, limit, lambda: spool.space().free)
        self.leases = Leases(bucket, self.grace)
        self._spool = spool
        self._catalog = Catalog(bucket)
        self._workers = Workers()
        self._pending = PendingGroups(spool, self.cache, self.leases, self._uploader)
        self.collector = Collector(bucket, self._catalog.records, self.leases, self.grace)

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    @property
    def outage(self) -> str | None:
        return self.bucket.outage and "the bucket is unavailable"

    def load(self, job: Job) -> JobState:
        return state_of(self._catalog.read(job), job)

    def update(self, job: Job, transition: Transition, upload: Upload | None = None) -> JobState:
        if upload is None:
            return self._update(job, transition, ())[0]
        assert isinstance(upload, BucketUpload)
        state, taken = self._update(job, transition, [upload.uploaded])
        if taken:
            with suppress(OSError):  # a restore then reads the bucket
                self.cache.adopt(upload.local.folder, upload.uploaded.data_id)
                upload.local.committed = True
        return state

    def _update(
        self, job: Job, transition: Transition, data: Sequence[UploadedData]
    ) -> tuple[JobState, bool]:
        """The new state, and whether it names `data`."""
        before, after = self._catalog.update(job, transition, data)
        named = after.referenced
        for data_id in before.referenced - named:
            self.cache.drop(data_id)
            self.collector.notice(key_of(job))
        return state_of(after, job), bool(data) and data[0].data_id in named

    def owners(self) -> list[str]:
        return self._catalog.owners()

    def jobs(self, owner: str) -> Iterator[JobState]:
        return self._catalog.of_owner(owner)

    def open_upload(self, job: Job, upload_id: str) -> BucketUpload:
        local = self._spool.open_upload(job, upload_id)
        uploader = self._uploader(job, local.folder)
        release = self.leases.hold(uploader.uploaded.data_id)

        def closed() -> None:
            release()
            if uploader.uploaded.sizes and not local.committed:
                self.collector.notice(key_of(job))

        return BucketUpload(local, uploader, closed)

    def _uploader(self, job: Job, folder: str) -> Uploader:
        return Uploader(self.bucket, self._workers, key_of(job), folder)

    def drop_uploads(self, older_than: float, owner: str | None = None) -> int:
        return self._spool.drop_uploads(older_than, owner)

    def kept_upload_bytes(self, owner: str | None) -> int:
        return self._spool.kept_upload_bytes(owner)

    def add_pending(self, job: Job, group: str, part: int | None, upload: Upload) -> None:
        assert isinstance(upload, BucketUpload)
        self._pending.put(job, group, part, upload)

    def list_pending(self, job: Job) -> list[Pending]:
        return self._pending.members(job)

    def open_pending(self, job: Job, group: str, part: int | None = None) -> Reader:
        return self._pending.open(job, group, part)

    def commit_pending(
        self, job: Job, group: str, transition: Transition, manifest: bytes | None
    ) -> JobState:
        return self._pending.commit(job, group, manifest, partial(self._update, job, transition))

    def drop_pending(self, job: Job, group: str) -> None:
        if self._pending.drop(job, group):
            self.collector.notice(key_of(job))

    def open_checkpoint(self, job: Job, number: int, part: int | None = None) -> BucketReader:
        ids = self._catalog.read(job).data.get(number)
        if ids is None:
            raise NotFound(f"{job} no longer has checkpoint {number}")
        if (index := 0 if part is None else part + 1) >= len(ids):
            raise Damaged("the bucket has no data for it")
        data_id = ids[index]

        def is_kept() -> bool:
            return data_id in self._catalog.read(job).referenced

        source = BucketData(self.bucket, data_id, data_folder(key_of(job), data_id), is_kept)
        release = self.leases.hold(data_id)
        return BucketReader(source, self.cache, self._spool.trash, self._workers, release)

    def append_history(self, job: Job, event: Fields) -> None:
        self._catalog.append_history(job, event)

    def history(self, job: Job) -> list[Fields]:
        return self._catalog.histories.read(key_of(job))

    def space(self) -> Space:
        return self._spool.space()

    def reclaim(self) -> None:
        """The cache gives way to uploads."""
        self.cache.clear()
        self._spool.reclaim()
