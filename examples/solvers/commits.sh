#!/bin/sh
# Hashes a text again and again. It rewrites `state` in place, and then calls `ckpt commit`.
set -eu
step=0 text=seed
[ ! -e state ] || read -r step text < state
while [ "$step" -lt "${STEPS:-100}" ]; do
    step=$((step + 1)) text=$(echo "$text" | sha256sum | cut -c 1-64)
    sleep 0.1
    echo "$step $text" > state
    ckpt commit || true  # `ckpt run` warns if this fails
done
echo "$text" > result
