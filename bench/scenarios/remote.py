"""A store through a server into a bucket, beside direct uploads to the same engine."""

from collections.abc import Iterator
from importlib.util import find_spec

from tests.support.fleet.seaweedfs import SeaweedFS

from .. import files
from ..contenders.s3 import CkptRemote, Obstore, S5cmd
from ..lab import Lab
from ..processes import Skipped, need
from ..results import Row
from ..sizes import in_words

_DIRECT = (S5cmd, Obstore)


def store(lab: Lab) -> Iterator[Row]:
    need("weed")
    if find_spec("obstore") is None:
        raise Skipped("obstore is not installed")
    # The engine gives no room back while the benchmark runs.
    lab.need_space((3 * lab.rounds + 3) * lab.sizes.remote_file)
    engine = lab.enter_context(SeaweedFS(lab.folder("engine")))
    source = lab.source(lab.sizes.remote_file)
    contenders = [CkptRemote(lab, engine), *lab.start(*_DIRECT, engine=engine)]
    row = Row(f"Store {in_words(source.bytes)} in SeaweedFS", "s", skipped=lab.skipped)
    for contender in lab.turns(contenders):
        files.uncache(engine.volumes)
        row.add(contender.name, contender.time_first_store(source))
    fastest = min((each.name for each in contenders[1:]), key=row.median)
    what = f"time against the fastest direct upload ({fastest})"
    row.expect(what, row.ratio(CkptRemote.name, fastest), "at most", 1.3)
    yield row
