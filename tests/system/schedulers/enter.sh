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

. tests/support/share-checkout.sh

# Not exec: as the first process, this shell reaps what the daemons leave behind.
IN_TEST_NAMESPACES=yes "$@"
exit
