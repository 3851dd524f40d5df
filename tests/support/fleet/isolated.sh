#!/bin/sh
# Runs a command with a network and mounts of its own, as Ceph needs. It needs root.
set -eu
OUTER_NETWORK=$(readlink /proc/self/ns/net)
export OUTER_NETWORK
exec unshare --net --mount sh -ec 'ip link set lo up; exec "$@"' - "$@"
