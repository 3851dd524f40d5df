# A pipeline that starts many short processes. Its arguments are ledger.c's.
seq 0 $(($2 - 1)) | while read -r step; do
  until [ -e "$3/$step" ]; do sleep 0.02; done
  sum=$(echo "$sum $step" | cksum)
  echo "step $step $sum"
  sleep 0.02
done | tee "$1"
cksum <"$1" >result
