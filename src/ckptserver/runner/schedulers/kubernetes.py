"""A pod of a Kubernetes Job. It knows its Job only from variables that the manifest sets."""

from collections.abc import Callable, Collection, Mapping

from ..processes.tree import read_stat
from .base import RequeueOutcome, Scheduler, default_name

JOB_UID = "CKPT_KUBERNETES_UID"
_JOB_NAME = "CKPT_KUBERNETES_JOB"
_START_TIME_FIELD = 19


class Kubernetes(Scheduler):
    why_unnamed = (
        f"a pod does not know its Job, unless the manifest sets {JOB_UID} from the label "
        "batch.kubernetes.io/controller-uid"
    )

    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        # Not by the host name: a Job that is made again under its old name is other work.
        self.submission = env.get(JOB_UID, "")
        if self.submission:
            self.name = default_name("k8s", env.get(_JOB_NAME, ""), "", self.submission)
        # Without an index, the pod before may have been another completion of the Job.
        self.restarted = bool(env.get("JOB_COMPLETION_INDEX")) or None
        # The pods of one index share a host name, so the container's start tells them apart.
        self.launch = env.get("HOSTNAME", "")
        if first := read_stat(1)[1]:
            self.launch += f" {int(first[_START_TIME_FIELD])}"

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        if not self.name:  # it may be any process in any pod
            return super().requeue(left, had)
        return RequeueOutcome("exit 99 asks the Job for a new pod, unless the Job was deleted")
