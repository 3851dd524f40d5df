# From the checkout's root: docker build -f deploy/docker/Dockerfile -t ckptserver .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN python3 -m venv /opt/ckptserver \
    && /opt/ckptserver/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/ckptserver/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
RUN groupadd --gid 5650 ckptserver \
    && useradd --no-log-init --uid 5650 --gid 5650 --no-create-home --home-dir /nonexistent \
        --shell /usr/sbin/nologin ckptserver \
    && install -d -o 5650 -g 5650 -m 700 /var/ckpt
COPY --from=build /opt/ckptserver /opt/ckptserver
ENV PATH=/opt/ckptserver/bin:$PATH \
    CKPTSERVER_SPOOL=/var/ckpt
USER 5650:5650
VOLUME /var/ckpt
EXPOSE 5650 5655
# http.client, since urllib would follow a proxy that the engine puts in the environment.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s \
    CMD ["python3", "-IS", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 5655); c.request('GET', '/healthz'); r = c.getresponse(); print(r.read().decode(), end=''); raise SystemExit(r.status != 200)"]
ENTRYPOINT ["ckptserver"]
