"""One server on a spool, or a fleet on a shared folder, for tests that must hold on both."""

import ckptserver
from ckptserver.config.folder_url import folder_url
from ckptserver.daemon.auth.keyring import KeyFile
from ckptserver.storage.bucket.objects.root import Root
from ckptserver.storage.bucket.objects.start import prepare


def folder_fleet(serve, root, count, *flags):
    (shared := root / "shared").mkdir()
    prepare(Root(str(shared)), create=True)
    KeyFile(key := str(root / "fleet.key"))
    remote = folder_url(str(shared))
    servers = [serve("--remote", remote, "--key-file", key, *flags) for _ in range(count)]
    for server in servers:
        (server.spool / "key").symlink_to(key)  # where the harness takes tokens from
    return servers


def client_of(stack, token, *places, **options):
    """A client with all these servers, proxies or addresses in its list."""
    listed = ",".join(getattr(each, "address", each) for each in places)
    return stack.enter_context(ckptserver.Client(listed, token=token, **{"timeout": 20} | options))
