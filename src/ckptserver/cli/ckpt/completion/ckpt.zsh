#compdef ckpt
# Completion of ckpt for zsh. ckpt itself is asked at each Tab, so this never goes stale.
_ckpt() {
    local -a answer whole owners
    local program=${${(Q)words[1]}/#\~\//$HOME/} line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    answer=("${(@f)$("$program" completion zsh --line="$line" 2>/dev/null </dev/null)}")
    (( ${answer[3]:-0} )) && compset -p $answer[3]
    case $answer[1] in
        files) _files ;;
        folders) _files -/ ;;
        command)
            shift $answer[2] words
            (( CURRENT -= answer[2] ))
            _normal ;;
        words)
            whole=(${${answer[4,-1]}:#*/})
            owners=(${(M)${answer[4,-1]}:#*/})
            _describe ckpt whole -- owners -S '' ;;
    esac
}
if [[ $funcstack[1] == _ckpt ]]; then _ckpt "$@"; else compdef _ckpt ckpt; fi
