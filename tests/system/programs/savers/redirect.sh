# Saves through the shell's redirection. The command that writes is the one to be killed.
step=$1
while :; do
    sh -c 'echo $$ > "$OUTSIDE/writer"
        for quarter in 1 2 3 4; do
            yes "$(printf %07d "$0")" | head -n 1000
            sleep 0.025
        done' "$step" > a.rst || exit
    sleep 0.1
    step=$((step + 1))
done
