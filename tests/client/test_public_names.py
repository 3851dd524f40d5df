"""The package's public names."""

import ckptserver

EXIT_STATUSES = {
    "CheckpointError": 1,
    "Invalid": 2,
    "NotFound": 3,
    "Unavailable": 4,
    "Denied": 5,
    "NoSpace": 6,
    "Damaged": 7,
    "Superseded": 8,
    "Finished": 9,
    "Incompatible": 10,
}


def test_the_public_names_are_exactly_these():
    clients = {"Client", "AsyncClient", "Upload", "Checkpoint", "commit", "listen_for_eviction"}
    results = {"Stored", "Restored", "Run", "RunInfo", "CheckpointInfo", "JobInfo", "Progress"}
    results |= {"FileInfo"}
    results |= {"TransferInfo"}
    assert set(ckptserver.__all__) == {*clients, *results, *EXIT_STATUSES, "__version__"}
    assert all(getattr(ckptserver, name).__doc__ for name in ckptserver.__all__)
    assert not hasattr(ckptserver, "Absent")


def test_each_error_has_its_exit_status_and_none_passes_for_another():
    errors = {getattr(ckptserver, name): status for name, status in EXIT_STATUSES.items()}
    for error, status in errors.items():
        assert error.exit_status == status
        assert errors.keys() & error.__mro__ == {error, ckptserver.CheckpointError}
