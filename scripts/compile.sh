# shellcheck shell=bash
# Compiles the core in place. Each function takes a Python, since each needs a build of its own.

setting() { "$1" -c "import sysconfig; print(sysconfig.get_config_var('$2'))"; }
has_headers() { [ -f "$(setting "$1" INCLUDEPY)/Python.h" ]; }

# Whether a command, which may have arguments, is a compiler that has the C library's headers.
compiles() { eval "$1 -E -x c -" <<<'#include <stdlib.h>' >/dev/null 2>&1; }

# Sets CC, unless the compiler that setuptools would choose is there.
find_compiler() {
    local name
    compiles "${CC:-$(setting "$1" CC)}" && return
    [ -z "${CC:-}" ] || fail "CC is $CC, which does not compile C."
    for name in cc gcc clang; do
        compiles "$name" && export CC=$name && return
    done
    # By its path, since pip hides the environment's modules from a build.
    name=$("$python" -c 'import ziglang; print(ziglang.__path__[0])' 2>/dev/null) || return
    # Python's own flags for the linker are those of another compiler.
    export CC="\"$name/zig\" cc" LDSHARED="\"$name/zig\" cc -shared"
    [[ $OSTYPE != darwin* ]] || LDSHARED="$LDSHARED -undefined dynamic_lookup"
}

get_compiler() {
    local absent=()
    find_compiler "$1" || absent+=(gcc libc6-dev)
    has_headers "$1" || absent+=("python$(setting "$1" VERSION)-dev")
    [ ${#absent[@]} -gt 0 ] || return 0
    apt_install "${absent[@]}" || true
    has_headers "$1" || fail "$1 lacks Python.h. Install the like of Debian's ${absent[*]}."
    find_compiler "$1" && return
    say "There is no C compiler. Installing Zig, which has one, into $venv. It takes 400 MB."
    pip_get ziglang && find_compiler "$1" || fail "No C compiler could be set up."
}

# The results count too, since another command may have replaced or removed them.
core_state() {
    (cd "$root" && find setup.py aiogpu \( -name setup.py -o -name '*.pyx' -o -name '*.px[di]' \
        -o -name '*.h' -o -name "*$(setting "$1" EXT_SUFFIX)" \) -exec cksum {} + | LC_ALL=C sort)
}

core_stamp() { echo "$root/build/core-$(setting "$1" SOABI)"; }
core_is_fresh() { [ "$(cat "$(core_stamp "$1")" 2>/dev/null)" = "$(core_state "$1")" ]; }
has_cython() { "$1" -c 'import Cython, setuptools' 2>/dev/null; }

# Installs nothing. setup.py passes over the modules that have not changed.
build_core() {
    core_is_fresh "$1" && return
    has_cython "$1" || fail "$1 lacks Cython or setuptools, which the core is built with."
    find_compiler "$1" || fail "The core needs a C compiler. Install one, or name it in CC."
    local before after
    before=$(core_state "$1" | grep -v '\.so$')
    say "Compiling what has changed of the core. All of it takes a minute or two."
    (cd "$root" && "$1" setup.py -q build_ext --inplace >&2) || fail "The core does not compile."
    after=$(core_state "$1")
    # What was edited meanwhile is left for the next time.
    [ "$before" != "$(grep -v '\.so$' <<<"$after")" ] || echo "$after" >"$(core_stamp "$1")"
}
