#!/bin/sh
# Hashes a text again and again. It saves by renaming a new file onto `state`.
set -eu
step=0 text=seed
[ ! -e state ] || read -r step text < state
while [ "$step" -lt "${STEPS:-100}" ]; do
    step=$((step + 1)) text=$(echo "$text" | sha256sum | cut -c 1-64)
    sleep 0.1
    echo "$step $text" > state.new
    mv state.new state
done
echo "$text" > result
