#!/usr/bin/env bash
set -euo pipefail
umask 022
PATH=$PATH:/usr/sbin:/sbin

usage='usage: install.sh [SPOOL]

Installs this checkout as the service ckptserver, with its spool in SPOOL (default /var/ckpt).
Run again, it upgrades and restarts the service, and keeps the settings and the spool.

  PYTHON   Python 3.11 or later, outside /home and /root (default /usr/bin/python3)
  EXTRAS   s3, to install what --remote s3://... needs
  SHARED   at the first installation, a folder that several servers keep their checkpoints in'

here=$(dirname "$(realpath "$0")")
python=${PYTHON:-/usr/bin/python3}
shared=${SHARED-}
venv=/opt/ckptserver
config=/etc/ckptserver/server.toml
units=/etc/systemd/system

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

hidden_from_the_service() {
  [[ $(realpath -m "$1")/ =~ ^/(home|root|run/user|tmp|var/tmp|dev)/ ]]
}

check_python() {
  "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "$python is not Python 3.11 or later with venv; install python3-venv, or set PYTHON"
  if hidden_from_the_service "$("$python" -c 'import sys; print(sys.base_prefix)')"; then
    fail "the service cannot see the folder of $python; set PYTHON to one of the system's"
  fi
}

check_path() {
  [[ $2 =~ ^/[A-Za-z0-9_./-]+$ ]] ||
    fail "$1 must be an absolute path of letters, digits and _./-"
  if hidden_from_the_service "$2"; then
    fail "the service cannot see $2; choose a folder such as $3"
  fi
}

check_spool() {
  check_path "the spool" "$spool" /var/ckpt
  if [[ -e $spool/FORMAT ]]; then
    [[ $(stat -c %U "$spool/FORMAT") == ckptserver ]] ||
      fail "the spool $spool is another user's; stop its daemon, and chown -R it to ckptserver"
  elif [[ -e $spool && ! -d $spool ]]; then
    fail "$spool is not a folder"
  elif [[ -d $spool && $(find "$spool/" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name lock) ]]; then
    fail "$spool holds other files; name an empty or a new folder"
  fi
}

make_account() {
  id ckptserver >/dev/null 2>&1 || useradd --system --user-group --no-create-home \
    --home-dir /nonexistent --shell "$(type -P nologin)" ckptserver
}

install_program() {
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet --constraint "$here/../../constraints.txt" \
    "$(realpath "$here/../..")${EXTRAS:+[$EXTRAS]}"
  for command in "$venv"/bin/ckpt*; do
    ln -sf "$command" /usr/local/bin/
  done
  install -m 644 "$here/ckptserver.service" "$units"
}

install_with_paths() {
  sed -e "${shared:+s|^#\(remote = \"file:\)|\1|; s|/shared/ckpt|$shared|; t}" \
    -e "s|/var/ckpt|$spool|" "$here/$1" | install -D -m 644 /dev/stdin "$2"
}

make_spool() {
  install -d -o ckptserver -g ckptserver -m 700 "$spool"
  runuser -u ckptserver -- env -i "$venv/bin/ckptserver" init --spool "$spool"
  install_with_paths spool.conf "$units/ckptserver.service.d/spool.conf"
  [[ -z $shared ]] || install_with_paths shared.conf "$units/ckptserver.service.d/shared.conf"
  install_with_paths logrotate /etc/logrotate.d/ckptserver
  # Last, since it marks the installation as whole.
  install_with_paths server.toml "$config"
}

if (($# > 1)) || [[ ${1-} == -* ]]; then
  echo "$usage"
  [[ $1 == --help || $1 == -h ]] && exit 0 || exit 2
fi
((EUID == 0)) || fail "run this as root"
check_python

if [[ -e $config ]]; then
  # An upgrade never makes a spool: its disk may just not be mounted.
  (($# == 0)) || fail "$config names the spool already; to upgrade, give no SPOOL"
  [[ -z $shared ]] || grep -qF "$shared" "$config" ||
    fail "$config does not name $shared; see docs/admin/shared-folder.md, or give no SHARED"
  install_program
  next="Upgraded ckptserver."
else
  spool=${1-/var/ckpt}
  make_account
  check_spool
  [[ -z $shared ]] || check_path SHARED "$shared" /shared/ckpt
  install_program
  make_spool
  next="Look through $config, then: systemctl enable --now ckptserver"
fi

if [[ -d /run/systemd/system ]]; then
  systemctl daemon-reload
  systemctl try-restart ckptserver
fi
echo "$next"
