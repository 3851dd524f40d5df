"""nginx's WebDAV module. It never syncs, so `sync` follows."""

import os
from pathlib import Path

from ..files import Source
from ..lab import Lab
from ..processes import Command, free_port, listening, need, serving
from . import curl
from .base import LOOPBACK, Contender, sync
from .tls import Certificate

_CONFIG = """
{user}
daemon off;
worker_processes auto;
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    sendfile on;
    sendfile_max_chunk 0;
    tcp_nopush on;
    keepalive_requests 1000000;
    client_max_body_size 0;
    client_body_buffer_size 1m;
    client_body_temp_path incoming;
    fastcgi_temp_path unused;
    proxy_temp_path unused;
    scgi_temp_path unused;
    uwsgi_temp_path unused;
    server {{
        listen {host}:{port} backlog=4096 {tls};
        root data;
        dav_methods PUT;
        create_full_put_path on;
    }}
}}
"""
_TLS = """ssl;
        ssl_certificate "{0.chain}";
        ssl_certificate_key "{0.key}";
        ssl_protocols TLSv1.3;
        ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256"""


class Nginx(Contender):
    name = "nginx + sync"

    def __init__(self, lab: Lab, host: str = LOOPBACK, tls: Certificate | None = None) -> None:
        need("nginx", "curl")
        super().__init__(lab)
        self.host, self.port = host, free_port(host)
        self._url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self._trust = ["--cacert", tls.chain] if tls else []
        config = self.home / "nginx.conf"
        user = "user root;" if os.geteuid() == 0 else ""
        config.write_text(
            _CONFIG.format(
                user=user, host=host, port=self.port, tls=_TLS.format(tls) if tls else ""
            )
        )
        command = ["nginx", "-p", self.home, "-c", config, "-e", "stderr"]
        lab.enter_context(serving(command, self.home / "log", lambda: listening(host, self.port)))

    def store(self, source: Source, job: str) -> list[Command]:
        upload = curl.upload(source, f"{self._url}/{job}", self.home)
        return [upload + self._trust, sync(self.data)]

    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        download = curl.download(source, f"{self._url}/{job}", target, self.home)
        return [download + self._trust, sync(target)]
