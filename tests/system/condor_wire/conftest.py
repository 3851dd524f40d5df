from tests.support.condor_wire import host, no_bug_is_logged, shadow  # noqa: F401
