# Completion of ckpt for bash. ckpt itself is asked at each Tab, so this never goes stale.
_ckpt() {
    local answer word=${2-${COMP_WORDS[COMP_CWORD]}} program=${COMP_WORDS[0]/#\~\//$HOME/}
    mapfile -t answer < <("$program" completion bash \
        --line="${COMP_LINE:0:COMP_POINT}" --word="$word" 2>/dev/null </dev/null)
    COMPREPLY=("${answer[@]:1}")
    case ${answer[0]-} in
        files) compopt -o default ;;
        folders) compopt -o dirnames ;;
        command)
            compopt -o default
            if [[ ${COMP_WORDS[COMP_CWORD-1]} == -- && $word != */* ]]; then
                mapfile -t COMPREPLY < <(compgen -c -- "$word")
            fi ;;
        words) [[ ${COMPREPLY[0]-} != */ ]] || compopt -o nospace ;;
    esac
}
complete -F _ckpt ckpt
