"""The manual's Job under a real API server and Job controller."""

import re

import pytest

from tests.system.recipes.clusters import Kubernetes

pytestmark = pytest.mark.slow

# So that any eviction that counts as a failure ends the Job.
STRICT = ("  podFailurePolicy:", "  backoffLimit: 0\n  podFailurePolicy:")


@pytest.fixture
def kubernetes(start_cluster):
    return start_cluster(Kubernetes)


def test_an_evicted_pod_and_a_deleted_one_are_replaced_and_resume_their_own_tasks(kubernetes):
    kubernetes.submit(STRICT, ("completions: 1", "completions: 2\n  parallelism: 2"))
    for task in "01":
        kubernetes.wait_for_run(1, task)
    first, second = kubernetes.live_pods()
    kubernetes.post(first, "eviction", "Eviction", "policy/v1")
    kubernetes.call("kubectl", "delete", "pod", second, "--wait=false")
    kubernetes.assert_resumed_and_finishes("0", "1")
    assert re.fullmatch(r"(k8s-sim-\w{8})\.task0 \1\.task1", " ".join(kubernetes.names()))
    assert "taken to be" not in kubernetes.output()


def test_a_suspended_job_without_an_index_resumes(kubernetes):
    kubernetes.submit(STRICT, ("Indexed", "NonIndexed"))
    kubernetes.wait_for_run(1)
    kubernetes.call("kubectl", "patch", "job", "sim", "--patch", '{"spec": {"suspend": true}}')
    kubernetes.wait(lambda: not kubernetes.get("pods")["items"])
    kubernetes.call("kubectl", "patch", "job", "sim", "--patch", '{"spec": {"suspend": false}}')
    kubernetes.assert_resumed_and_finishes()
    assert "taken to be" not in kubernetes.output()


def test_a_job_that_is_made_again_is_new_work_unless_it_is_given_the_old_name(kubernetes):
    def run_and_delete(number, *changes):
        kubernetes.submit(*changes)
        kubernetes.wait_for_run(number, "0")
        kubernetes.call("kubectl", "delete", "job", "sim")
        kubernetes.wait(lambda: not kubernetes.get("pods")["items"])

    run_and_delete(1)
    [name] = kubernetes.names()
    run_and_delete(2)
    run_and_delete(3, ("[ckpt, run,", f"[ckpt, run, {name},"))
    reports = kubernetes.reports("0")
    assert [step for word, step, *_ in reports if word == "began"] == ["0", "0", reports[1][1]]
    assert len(kubernetes.names()) == 2
