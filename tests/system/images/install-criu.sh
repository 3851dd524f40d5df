#!/usr/bin/env bash
# Install Debian 13's CRIU as FOLDER/bin/criu, where any account can run it. Needs no root.
# Debian 12's own fails on Linux 6.13 and later.
# usage: install-criu.sh PYTHON FOLDER
set -euo pipefail
umask 022
python=$1
mkdir -p "$2/bin"
folder=$(realpath "$2")
checkout=$(realpath "$(dirname "$0")/../../..")

chmod 755 "$folder"
"$python" -m pip install --quiet --upgrade --target "$folder/patchelf" \
  --constraint "$checkout/constraints.txt" patchelf
PATCHELF=$folder/patchelf/bin/patchelf "$checkout/tests/support/unpack-debian.sh" \
  "$folder/trixie" trixie criu usr/sbin/criu
ln --symbolic --force ../trixie/usr/sbin/criu "$folder/bin/criu"
"$folder/bin/criu" --version
