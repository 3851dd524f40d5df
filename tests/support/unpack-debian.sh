#!/usr/bin/env bash
# Unpack a package of any Debian suite into ROOT, with all that it depends on, and make its programs
# use that suite's C library. Needs no root. Each PROGRAM is a pattern below ROOT.
# usage: [PATCHELF=patchelf] unpack-debian.sh ROOT SUITE PACKAGE PROGRAM...
set -euo pipefail
umask 022
root=$(realpath --canonicalize-missing "$1")
suite=$2 package=$3 patchelf=${PATCHELF:-patchelf}
shift 3

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" | sed -n 1p)
if [[ -z $mirror ]]; then
  echo "apt's configuration names no mirror for $release; this needs a Debian machine" >&2
  exit 1
fi

work=$root.apt
mkdir -p "$root" "$work"/{lists,archives}/partial "$work/none"
touch "$work/status" # with nothing installed, apt fetches every dependency
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
  >"$work/sources.list"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list"
  -o "Dir::Etc::SourceParts=$work/none" -o "Dir::State::Lists=$work/lists"
  -o "Dir::State::Status=$work/status" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)"
  -o Acquire::Retries=3 -o Acquire::Languages=none -o Debug::NoLocking=true)
"${apt[@]}" update --error-on=any
"${apt[@]}" install --yes --download-only --no-install-recommends "$package"
for archive in "$work"/archives/*.deb; do
  dpkg-deb --extract "$archive" "$root"
done
rm -r "$work"

loader=$(find "$root"/usr/lib/*-linux-gnu* -maxdepth 1 -name 'ld-linux*' -print -quit)
for pattern; do
  for program in "$root"/$pattern; do
    if [[ ! -L $program ]] && "$patchelf" --print-interpreter "$program" &>/dev/null; then
      "$patchelf" --set-interpreter "$loader" "$program"
      "$patchelf" --force-rpath --set-rpath \
        "$root/usr/lib:$root/usr/lib/$package:$(dirname "$loader")" "$program"
    fi
  done
done
