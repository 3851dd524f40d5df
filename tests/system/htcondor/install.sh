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

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" | sed -n 1p)
if [[ -z $mirror ]]; then
  echo "apt's configuration names no mirror for $release; this needs a Debian machine" >&2
  exit 1
fi

unpack() {
  local suite=$1 root=$folder/$1 work=$folder/$1.apt
  mkdir -p "$root" "$work"/{lists,archives}/partial "$work/none"
  touch "$work/status" # with nothing installed, apt fetches every dependency
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$work/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list"
    -o "Dir::Etc::SourceParts=$work/none" -o "Dir::State::Lists=$work/lists"
    -o "Dir::State::Status=$work/status" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)"
    -o Acquire::Retries=3 -o Acquire::Languages=none -o Debug::NoLocking=true)
  "${apt[@]}" update --error-on=any
  "${apt[@]}" install --yes --download-only --no-install-recommends condor
  for package in "$work"/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
  done
  rm -r "$work"

  local loader patchelf=$folder/venv/bin/patchelf
  loader=$(find "$root"/usr/lib/*-linux-gnu* -maxdepth 1 -name 'ld-linux*' -print -quit)
  for program in "$root"/usr/{bin,sbin}/condor_* "$root"/usr/libexec/condor/*; do
    if [[ ! -L $program ]] && "$patchelf" --print-interpreter "$program" &>/dev/null; then
      "$patchelf" --set-interpreter "$loader" "$program"
      "$patchelf" --force-rpath --set-rpath \
        "$root/usr/lib:$root/usr/lib/condor:$(dirname "$loader")" "$program"
    fi
  done
  CONDOR_CONFIG=/dev/null "$root/usr/bin/condor_version"
}

chmod 755 "$folder"
# Under root the pool runs as another account, which cannot reach a Python in root's home.
base=$python
[[ $EUID == 0 && -x /usr/bin/python3 ]] && base=/usr/bin/python3
"$base" -m venv --without-pip "$folder/venv"
"$python" -m pip --python "$folder/venv/bin/python" install --quiet \
  --constraint "$checkout/constraints.txt" "$checkout" patchelf
for suite; do
  unpack "$suite"
done
