#!/usr/bin/env bash
# Runs the GPU tests and benchmarks in this folder. It goes on after a failure.
set -u
shopt -s nullglob
cd "$(dirname "$0")" || exit 2

usage() {
    cat <<'END'
usage: run.sh [tests|sanitize|bench|links|all] [FILTER]

  tests     the GPU tests and the examples; under pytest, the Python package's and scripts/test_*.py
  sanitize  the GPU tests under memcheck and racecheck, but for those named *unsanitized*
  bench     the benchmarks, `gradwire bench`, and the other scripts that do not start with _
  links     DDP, FSDP2 and the probe on NCCL between hosts with shaped links; needs root, and iproute2's ip and tc
  all       the first three (the default)

FILTER keeps what has it in its name: a package, a test, an example, a benchmark or a script.
PYTHON names the interpreter (python3), and JOB_SECONDS limits each job (900).
END
}

mode=${1:-all}
filter=${2:-}
python=${PYTHON:-python3}
unpacked=$(mktemp -d "$PWD/unpacked.XXXXXX") || exit 2
trap 'rm -rf "$unpacked"' EXIT
tar -xzf contents.tar.gz -C "$unpacked" && cd "$unpacked" || exit 2
export PATH="$PWD/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin"
export PYTHONPATH="$PWD/python/site${PYTHONPATH:+:$PYTHONPATH}"
summary=()
failures=0
# `timeout` gives a job a process group of its own, which our signals would not reach.
trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT TERM HUP

record() { # name, exit status, seconds
    local verdict=ok
    if [ "$2" -ne 0 ]; then
        verdict="FAILED ($2)"
        failures=$((failures + 1))
    fi
    summary+=("$(printf '%-13s %4d s  %s' "$verdict" "$3" "$1")")
}

job() { # name, command...
    local name=$1 start=$SECONDS
    shift
    echo "== $name"
    timeout --kill-after=5 "${JOB_SECONDS:-900}" "$@" </dev/null &
    wait $!
    record "$name" $? $((SECONDS - start))
}

named_job() {
    if [[ $1 == *"$filter"* ]]; then job "$@"; fi
}

# Sorts the chosen tests of a binary into `ordinary` and `unsanitized`.
list_tests() {
    local listing line
    ordinary=() unsanitized=()
    listing=$("$1" --ignored --list --format terse) || record "list $1" $? 0
    while IFS= read -r line; do
        [[ $line == *": test" && "${1#tests/} ${line%: test}" == *"$filter"* ]] || continue
        case $line in
        *unsanitized*) unsanitized+=("${line%: test}") ;;
        *) ordinary+=("${line%: test}") ;;
        esac
    done <<<"$listing"
}

run_tests() {
    local binary test script
    for binary in tests/*; do
        list_tests "$binary"
        if [ ${#ordinary[@]} -gt 0 ]; then
            job "$binary" "$binary" --ignored --exact "${ordinary[@]}"
        fi
        # These may ruin their context or fill the GPU, so each has a process to itself.
        for test in ${unsanitized[@]+"${unsanitized[@]}"}; do
            job "$binary $test" "$binary" --ignored --exact "$test"
        done
    done
    # An example that takes an argument takes a GPU's index.
    for binary in examples/*; do
        named_job "$binary" "$binary" 0
    done
    for script in scripts/test_*.py; do
        named_job "$script" "$python" -m pytest -q -p no:cacheprovider "$script"
    done
    if [ -d python/tests ]; then
        named_job "gradwire-py" env GRADWIRE_TEST_DEVICE=cuda \
            "$python" -m pytest -q -p no:cacheprovider python/tests
    fi
}

run_sanitizers() {
    local binary tool
    for binary in tests/*; do
        list_tests "$binary"
        [ ${#ordinary[@]} -gt 0 ] || continue
        for tool in memcheck racecheck; do
            # Tests make the driver refuse calls on purpose, and check that themselves.
            job "$tool $binary" compute-sanitizer --tool "$tool" --error-exitcode 9 \
                --report-api-errors no "$binary" --ignored --test-threads 1 --exact "${ordinary[@]}"
        done
    done
}

run_benchmarks() {
    local binary script
    for binary in benches/*; do
        named_job "$binary" "$binary"
    done
    if [ -e bin/gradwire ]; then
        named_job "gradwire bench" bin/gradwire bench --device gpu
    fi
    for script in scripts/[!_]*.py; do
        case $script in
        scripts/test_* | scripts/conftest.py) ;;
        *) named_job "$script" "$python" "$script" ;;
        esac
    done
}

run_links() {
    named_job "host_bytes" xtask shaped --rate 25gbit --hosts 4,4 "$python" links/host_bytes.py --gpu
    named_job "host_bytes, sharded" xtask shaped --rate 25gbit --hosts 2,2 "$python" links/host_bytes.py --gpu --sharded
    named_job "ddp_speed" xtask shaped --rate 1gbit,10gbit,25gbit "$python" links/ddp_speed.py --gpt2
    named_job "probe_accuracy" xtask shaped --rate 10gbit,1gbit,100mbit "$python" links/probe_accuracy.py --device gpu
    named_job "sites_speed" xtask shaped --rate 200mbit "$python" links/delay.py 50 "$python" links/sites_speed.py --gpu
    named_job "fsdp_speed" xtask shaped --rate 10gbit --hosts 2,2 "$python" links/fsdp_speed.py
    named_job "fsdp_speed, 2 ranks" xtask shaped --rate 10gbit "$python" links/fsdp_speed.py
}

case $mode in
tests) run_tests ;;
sanitize) run_sanitizers ;;
bench) run_benchmarks ;;
links) run_links ;;
all) run_tests; run_sanitizers; run_benchmarks ;;
-h | --help) usage; exit 0 ;;
*) usage >&2; exit 2 ;;
esac

if [ ${#summary[@]} -eq 0 ]; then
    echo "nothing in this bundle matches: $mode $filter" >&2
    exit 1
fi
printf '\n== summary\n'
printf '%s\n' "${summary[@]}"
echo "$failures of ${#summary[@]} jobs failed"
[ "$failures" -eq 0 ]
