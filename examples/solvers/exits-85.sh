#!/bin/sh
# Hashes a text again and again. After every fifth step it saves, and exits 85.
set -eu
step=0 text=seed
[ ! -e state ] || read -r step text < state
while [ "$step" -lt "${STEPS:-100}" ]; do
    step=$((step + 1)) text=$(echo "$text" | sha256sum | cut -c 1-64)
    sleep 0.1
    if [ $((step % 5)) = 0 ]; then
        echo "$step $text" > state
        exit 85
    fi
done
echo "$text" > result
