"""Shell completion for `python -m runner`. Hydra's own script knows only `python FILE`."""

SCRIPT = r"""
_runner_completion() {
    local pattern='^(.*[[:space:]]-m[[:space:]]+runner)([[:space:]].*)$'
    [[ ${COMP_LINE:0:COMP_POINT} =~ $pattern ]] || return 0
    local typed=${BASH_REMATCH[2]} choices
    choices=$(COMP_LINE="runner$typed" "${COMP_WORDS[0]}" -m runner -sc query=bash 2>/dev/null)
    COMPREPLY=($choices)
    # Bash replaces only what follows the last equals sign.
    [[ ${typed##* } == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} == *[=./] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _runner_completion python python3
"""
