#!/usr/bin/env bash
# Installs what it can of the peers and tools. The benchmark reports whatever is missing as skipped.
set -uo pipefail
folder=$1
PATH=$PATH:/usr/sbin:/sbin

declare -A packages=(
  [curl]=curl [fio]=fio [nginx]=nginx-light [openssl]=openssl [rsync]=rsync
  [tc]=iproute2 [time]=time
)
missing=()
for program in "${!packages[@]}"; do
  type -P "$program" >/dev/null || missing+=("${packages[$program]}")
done

if ((${#missing[@]})); then
  if ((EUID == 0)) && type -P apt-get >/dev/null; then
    apt-get update -qq
    # Run level 1 keeps Debian from starting a system-wide nginx.
    DEBIAN_FRONTEND=noninteractive RUNLEVEL=1 \
      apt-get install -y -qq --no-install-recommends "${missing[@]}"
  else
    echo "To measure everything, install: ${missing[*]}" >&2
  fi
fi

if [[ ! -x $folder/minio/bin/minio ]] && ! type -P minio >/dev/null; then
  if type -P micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/$folder/minio" --channel conda-forge minio-server
  else
    echo "To measure MinIO, put minio or micromamba on the PATH." >&2
  fi
fi

if [[ ! -x $folder/s3/bin/weed ]] && ! type -P weed s5cmd >/dev/null; then
  if type -P micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/$folder/s3" --channel conda-forge seaweedfs=4.18 s5cmd
  else
    echo "To measure --remote, put weed and s5cmd, or micromamba, on the PATH." >&2
  fi
fi
exit 0
