#!/usr/bin/env bash
# Install what a pool needs into FOLDER, where any account can run it: this package in FOLDER/venv,
# and each Debian suite's HTCondor, with that suite's C library, in FOLDER/SUITE. Needs no root.
# usage: install.sh PYTHON FOLDER SUITE...
set -euo pipefail
umask 022
python=$1
folder=$(realpath "$2")
shift 2
checkout=$(realpath "$(dirname "$0")/../../..")

chmod 755 "$folder"
# Under root the pool runs as another account, which cannot reach a Python in root's home.
base=$python
[[ $EUID == 0 && -x /usr/bin/python3 ]] && base=/usr/bin/python3
"$base" -m venv --without-pip "$folder/venv"
"$python" -m pip --python "$folder/venv/bin/python" install --quiet \
  --constraint "$checkout/constraints.txt" "$checkout" patchelf
for suite; do
  PATCHELF=$folder/venv/bin/patchelf "$checkout/tests/support/unpack-debian.sh" "$folder/$suite" \
    "$suite" condor 'usr/bin/condor_*' 'usr/sbin/condor_*' 'usr/libexec/condor/*'
  CONDOR_CONFIG=/dev/null "$folder/$suite/usr/bin/condor_version"
done
