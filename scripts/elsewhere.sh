# shellcheck shell=bash
# What `scripts/test --all` adds. Each runs a part of the suite, or notes why it can't.

leave_out() {
    left_out="$left_out; $*"
    say "Leaving out $*"
}

# It comes with Chromium, which the tests install.
swiftshader_manifest() {
    local folder folders=(/usr/lib{,64}/chromium{,-browser} /opt/google/chrome)
    [ -z "${SWIFTSHADER_DIR:-}" ] || folders=("$SWIFTSHADER_DIR")
    for folder in "${folders[@]}"; do
        [ -f "$folder/vk_swiftshader_icd.json" ] && echo "$folder/vk_swiftshader_icd.json" && return
    done
    return 1
}

on_swiftshader() {
    local manifest
    if ! manifest=$(swiftshader_manifest); then
        leave_out "SwiftShader (install Chromium, or name its folder in SWIFTSHADER_DIR)"
        return
    fi
    say "pytest on SwiftShader"
    VK_DRIVER_FILES=$manifest VK_ICD_FILENAMES=$manifest AIOGPU_TEST_DEVICES=vulkan:swiftshader \
        AIOGPU_TEST_LOOPS=asyncio "$venv/bin/pytest" -n 2 -m "not long" \
        tests/{conformance,robustness,serving,kernel_language/test_same_answers.py} "$@"
}

on_sanitizers() {
    if get_sanitizer address; then
        sanitized address "$@"
    else
        leave_out "the sanitizers (they need Linux, and GCC with libasan and libubsan)"
    fi
}

# Prints the path of a Python of that version, which is fetched if need be and if possible.
get_python() {
    local version=$1 name prefix=$venv/python$1
    for name in "python$version" "$prefix/bin/python" \
        "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
        "$name" -c 'import ensurepip' 2>/dev/null && echo "$name" && return
    done
    for name in micromamba mamba conda; do
        has "$name" && "$name" create -qy -p "$prefix" --override-channels -c conda-forge \
            "python=$version" >/dev/null 2>&1 && echo "$prefix/bin/python" && return
    done
    has uv && uv python install -q "$version" && uv python find "$version"
}

# Fails if some package has no wheel for that Python yet. Compiles the core for it, in place.
install_wheels() {
    "$1/bin/python" -m pip install -q --disable-pip-version-check --only-binary :all: \
        -e "${root}[$2]" "${@:3}" >"$1/install.log" 2>&1
}

on_newest_python() {
    local minor base newest=$venv/newest
    # Python 3.15 is that of 2026, and there is one each year.
    for ((minor = $(date +%Y) - 2011; minor >= 12; minor--)); do
        if ! base=$(get_python "3.$minor"); then
            say "Python 3.$minor can't be had."
        elif "$base" -m venv --clear "$newest" && install_wheels "$newest" core-test --dry-run; then
            break
        else
            leave_out "Python 3.$minor ($(grep ERROR "$newest/install.log" | tail -n 1))"
        fi
    done
    if [ "$minor" -lt 12 ]; then
        leave_out "the newest Python and NumPy (install Python 3.12 or newer, conda or uv)"
        return
    fi
    # The wheels exist, so a failure from here on is ours.
    say "Compiling the core for Python 3.$minor"
    get_compiler "$newest/bin/python"
    if ! install_wheels "$newest" core-test; then
        cat "$newest/install.log" >&2
        return 1
    fi
    local skip=""
    "$newest/bin/python" -m pip install -q --disable-pip-version-check flask >&2 || return
    if ! install_wheels "$newest" slang; then
        leave_out "Slang on Python 3.$minor (slangpy has no wheel for it)"
        skip=--skip-absent
    fi
    if ! install_wheels "$newest" cuda; then
        leave_out "CUDA's bindings on Python 3.$minor (cuda-bindings has no wheel for it)"
        skip=--skip-absent
    fi
    say "pytest on Python 3.$minor and $("$newest/bin/python" -m pip freeze | grep -i '^numpy=')"
    "$newest/bin/pytest" -n 2 -m "not long" $skip \
        tests/{conformance,internals,scheduling,serving,threads} \
        tests/kernel_language/test_{launching,translation}.py "$@"
}
