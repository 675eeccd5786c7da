# shellcheck shell=bash
# Runs tests on a copy of the tree whose core has sanitizers. Python and the drivers have none.

address_tests="tests/scheduling tests/*/test_model.py tests/*/test_packer_fuzz.py
    tests/robustness/test_fault_sweep.py tests/robustness/test_out_of_memory.py
    tests/robustness/test_stalls.py"
thread_tests="tests/conformance/test_model.py tests/conformance/test_transfers.py tests/threads"

# Prints the path of one of GCC's libraries. For one that is missing, GCC gives back the name.
gcc_library() { gcc "-print-file-name=$1" 2>/dev/null | grep /; }

has_sanitizer() { [[ $OSTYPE == linux* ]] && gcc_library "lib${1:0:1}san.so" >/dev/null; }
get_sanitizer() { has_sanitizer "$1" || { apt_install gcc libc6-dev && has_sanitizer "$1"; }; }

# Keeps the copy's own build/, so that only what has changed is compiled again.
build_sanitized() {
    local copy=$1 flags=-fsanitize=$2 name
    mkdir -p "$copy"
    for name in aiogpu benchmarks docs examples fuzz tests README.md pyproject.toml setup.py; do
        rm -rf "${copy:?}/$name"
        cp -R "$root/$name" "$copy" || return
    done
    # With a free list, a dead object stays valid memory. Not every compiler lets integers wrap.
    (cd "$copy" && env -u LDSHARED CC=gcc LDFLAGS="$flags" \
        CFLAGS="$flags -fno-sanitize-recover=all -O0 -g1 -fno-wrapv -DCYTHON_USE_FREELISTS=0" \
        "$python" setup.py -q build_ext --inplace >&2)
}

# Takes `address` or `thread`, then pytest's arguments.
sanitized() {
    local kind=$1 copy=$root/build/sanitize-$1 checks=thread tests=$thread_tests status=0
    shift
    [ "$kind" = thread ] || checks=address,undefined tests=$address_tests
    say "Compiling the core with -fsanitize=$checks in $copy"
    build_sanitized "$copy" "$checks" || return
    # In files, since a test may hide what a process prints, or expect that process to fail.
    local reports=$copy/reports report
    rm -rf "$reports" && mkdir "$reports"
    # The drivers' LLVM replaces the stack for signals, which ASan would then fail to free.
    local options="log_path='$reports/report':allocator_may_return_null=1:use_sigaltstack=0"
    # The sanitizer has to load first, and it looks for C++'s `throw` before any driver brings it.
    local preload
    preload="$(gcc_library "lib${kind:0:1}san.so") libstdc++.so.6"
    say "pytest with -fsanitize=$checks"
    # Python and the drivers leak by design. UBSan ignores log_path beside ASan, so it aborts,
    # which ASan reports.
    (cd "$copy" && PYTHONPATH=$copy${PYTHONPATH:+:$PYTHONPATH} PYTHONMALLOC=malloc \
        ASAN_OPTIONS="$options:detect_leaks=0:handle_abort=1:${ASAN_OPTIONS:-}" \
        UBSAN_OPTIONS="$options:abort_on_error=1:${UBSAN_OPTIONS:-}" \
        TSAN_OPTIONS="$options:suppressions='$root/scripts/thread.supp':${TSAN_OPTIONS:-}" \
        AIOGPU_TEST_LOOPS=${AIOGPU_TEST_LOOPS:-asyncio} \
        AIOGPU_TEST_FAULTS=${AIOGPU_TEST_FAULTS:-thin} \
        AIOGPU_TEST_VALIDATION=${AIOGPU_TEST_VALIDATION:-0} LD_PRELOAD=$preload \
        "$python" -m pytest -n 2 -m "not long" -o testpaths="$tests" "$@") || status=1
    for report in "$reports"/*; do
        # A refused allocation leaves only a warning.
        grep -sqv 'WARNING: .*Sanitizer failed to allocate' "$report" || continue
        say "$report"
        cat "$report" >&2
        status=1
    done
    return $status
}
