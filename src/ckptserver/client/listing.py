"""Listing jobs. An older server neither filters nor knows activities, so the client makes up."""

from collections import Counter
from collections.abc import Iterator

from ..model.errors import Damaged, Denied, NotFound
from ..model.fields import Fields
from ..model.runs.telling import latest_telling
from ..protocol import requests
from ..protocol.activity import Evidence, Save, Wanted, activity_view
from .operations import Operations
from .results import JobInfo, read_result


def list_jobs(ops: Operations, request: requests.Jobs, look_up: int = 200) -> list[JobInfo]:
    """An older server is asked about each of the `look_up` latest jobs, and any a filter needs."""
    jobs = ops.items(request)
    if jobs and "activity" not in jobs[0]:
        jobs = list(_made_up_for(ops, request, jobs, look_up))
    return [read_result(JobInfo, job) for job in jobs]


def _made_up_for(
    ops: Operations, request: requests.Jobs, jobs: list[Fields], most: int
) -> Iterator[Fields]:
    wanted, status = Wanted(request), ops.ask(requests.Status())
    now, listed = status["time"], Counter[str]()
    if not status["admin"] and request.owner not in (None, status["owner"]):
        raise Denied(f"you may list only {status['owner']}'s jobs, and not {request.owner}'s")
    jobs = [job for job in jobs if wanted.job(job["job"])]
    first = sorted(jobs, key=lambda job: (job["state"] == "finished", -job["time"]))[:most]
    chosen = {job["job"] for job in first}
    by_age = (request.older_than, request.newer_than) != (None, None)
    for job in jobs:
        if finished := job["state"] == "finished":
            job["activity"] = "finished"
        if job["job"] in chosen or by_age or (request.activity and not finished):
            try:
                job |= activity_view(_evidence(ops, job), now)
            except NotFound:  # it was removed meanwhile
                continue
            except Damaged:
                pass
        if wanted.activity(job.get("activity")) and wanted.age(job.get("saved"), job["time"], now):
            listed[owner := job["job"].partition("/")[0]] += 1
            if request.most is None or listed[owner] <= request.most:
                yield job


def _evidence(ops: Operations, job: Fields) -> Evidence:
    saves = [Save(each.number, each.state, each.time, each.run) for each in ops.list(job["job"])]
    if job["state"] == "finished":
        return Evidence(job["run"], False, job["time"], job["time"], saves, {})
    events: list[Fields] = []
    latest: dict[str, Fields] = {}
    starts = 0
    for run in ops.items(requests.History(job=job["job"])):
        events = run["events"]
        latest = {event["event"]: event for event in events}
        starts = 0 if run["ending"] in ("removed", "expired") else starts + ("start" in latest)
    finished = latest["finish"]["time"] if "finish" in latest else None  # and damaged since
    telling = latest_telling(lambda kind: (each for each in events[::-1] if each["event"] == kind))
    stored_by = max((each.run or 0 for each in saves if each.state == "good"), default=0)
    in_vain = min(starts, job["run"] - stored_by)
    return Evidence(job["run"], starts > 0, job["time"], finished, saves, telling, in_vain)
