# Runs the line in $1, and fails if any part of a pipeline or any background job has failed.
# Bash alone would report only the last command in the foreground.
#
# This must be read as a script, since under `bash -c` the shell forgets every job that has ended.

set -o pipefail
__line=$1 __failure=0 __killed= __started=() __waited=()
shift

__failed() {
    # A job that the line has killed itself, such as a server, has not failed.
    [[ $__killed && $1 -gt 128 ]] || __failure=$1
}
kill() { __killed=1; builtin kill "$@"; }
disown() { :; }

# Without arguments, the builtin discards the jobs' statuses. With them, the line gets the status.
wait() {
    local pid status list
    if (($#)); then
        for pid; do [[ $pid == *[!0-9]* ]] || __waited[pid]=1; done
        builtin wait "$@"
        return
    fi
    [[ ${!:-} ]] || return 0
    # The list goes through a file, because in `$(jobs -p)` it would lack the jobs that have ended.
    list=$(mktemp) && jobs -p >|"$list" || exit
    set -- $(cat "$list" && rm "$list")
    for pid; do builtin wait "$pid" || __failed $?; done
    # A job that died of a signal has left the list, and is known only by its process id.
    for pid in "${!__started[@]}"; do
        [[ ${__waited[pid]:-} ]] || builtin kill -0 "$pid" || builtin wait "$pid" && continue
        status=$?
        ((status <= 128 || status == 141)) || __failed $status
    done 2>/dev/null
}

{
    trap '((__started[${!:-$$}] = 1))' DEBUG
    eval "$__line"$'\n''__status=$? __last_part=${PIPESTATUS[-1]}'
    __status=${__status:-$?}
    # The line's own trap may be what ends its jobs, and then they cannot be waited for here.
    [[ ${!:-} && $(trap -p EXIT) ]] || wait

    # In `yes | train`, the first part dies of SIGPIPE. That is no failure, unless `&&` skipped work.
    if [[ $__status == 141 && $__last_part == 0 && ${__line#*|} != *'&&'* ]]; then __status=0; fi
    exit $((__status ? __status : __failure))
} </dev/null
