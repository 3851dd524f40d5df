#!/bin/sh
# A job that takes one step between checkpoints, when the test allows it. $1 is the test's folder.
set -eu
step=$(cat state/step 2>/dev/null || echo 0)

if [ "$step" -gt 0 ]; then
  while IFS= read -r name; do
    [ "$(cat "state/$name")" = "$step $name" ] || echo "$name is wrong" >>"$1/trace"
  done <"$1/names"
  state/program || echo "the program does not run" >>"$1/trace"
fi
[ -e begun ] || echo "begins" >>"$1/trace"
touch begun
echo "$step" >>"$1/trace"

until [ -e "$1/allow$((step + 1))" ]; do
  [ -e "$1/finish" ] && exit 0
  sleep 0.1
done

step=$((step + 1))
mkdir -p state/0000
echo "$step" >state/step
while IFS= read -r name; do
  printf '%s %s\n' "$step" "$name" >"state/$name"
done <"$1/names"
cp /bin/true state/program
exit 85
