# To be sourced in the checkout, in a mount namespace of its own that has a fresh /run.

# Other users need the checkout and Python. A closed folder above either, such as /root, is
# covered here by an open one that holds nothing else.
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
