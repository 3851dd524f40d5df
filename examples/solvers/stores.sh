#!/bin/sh
# Hashes a text again and again. It restores and stores `state` itself.
set -eu
step=0 text=seed
if [ -n "${CKPT_RESUMED:-}" ]; then
    ckpt restore "$CKPT_JOB"
    read -r step text < state
    echo "resumed from checkpoint $CKPT_RESUMED, at step $step" >&2
fi
while [ "$step" -lt "${STEPS:-100}" ]; do
    step=$((step + 1)) text=$(echo "$text" | sha256sum | cut -c 1-64)
    echo "$step $text" > state
    ckpt store "$CKPT_JOB" state
done
echo "$text" > result
ckpt store "$CKPT_JOB" state result
