#!/bin/sh
# Makes fresh namespaces into a host named localhost with two users, and runs a command there.
set -eu
[ $$ = 1 ] || { echo "run this through \`make scheduler-test\`" >&2; exit 2; }

ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, Slurm's address look-ups fail
hostname localhost
mount -t tmpfs -o mode=755 tmpfs /run

replace() {
  cat >"/run/$1"
  mount --bind "/run/$1" "/etc/$1"
}
echo "127.0.0.1 localhost" | replace hosts
others() { grep -v -e ^alice: -e ^bob: -e ':x:4200[12]:' "$1"; }
{ others /etc/passwd; printf '%s:x:%s:%s::/:/bin/sh\n' alice 42001 42001 bob 42002 42002; } | replace passwd
{ others /etc/group; printf '%s:x:%s:\n' alice 42001 bob 42002; } | replace group

# The users need the checkout and Python. A closed folder above either, such as /root, is covered
# here by an open one that holds nothing else.
closed_above() {
  while [ "$1" != / ]; do
    set -- "$(dirname "$1")"
    find "$1" -maxdepth 0 ! -perm -o=x
  done | tail -1
}
checkout=$(pwd -P)
python=$(.venv/bin/python -c 'import sys; print(sys.base_prefix)')
mkdir /run/checkout /run/python
mount --bind "$checkout" /run/checkout
mount --bind "$python" /run/python
for needed in "$checkout" "$python"; do
  closed=$(closed_above "$needed" 2>/dev/null)
  [ -z "$closed" ] || mount -t tmpfs -o mode=755 tmpfs "$closed"
done
[ -e "$checkout" ] || mount --mkdir --bind /run/checkout "$checkout"
[ -e "$python" ] || mount --mkdir --bind /run/python "$python"
cd "$checkout"

# Not exec: as the first process, this shell reaps what the daemons leave behind.
IN_TEST_NAMESPACES=yes "$@"
exit
