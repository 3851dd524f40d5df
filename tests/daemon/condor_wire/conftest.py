from tests.support.condor_wire import host, no_bug_is_logged, old, root, server, shadow  # noqa: F401
