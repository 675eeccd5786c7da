# shellcheck shell=bash
# The set-up that scripts/demo and scripts/test share. Each step does nothing if it is not needed.

root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
python=$venv/bin/python
export PATH=$venv/bin:$PATH
source "$root/scripts/compile.sh"

# PoCL runs the linker from binutils.
opencl_packages=(pocl-opencl-icd binutils)
vulkan_packages=(mesa-vulkan-drivers libvulkan1 glslang-tools)

say() { echo "==> $*" >&2; }
fail() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }
aiogpu() { "$python" -P -m aiogpu "$@"; }

find_python() {
    local name
    for name in ${PYTHON:+"$PYTHON"} python3 python3.{14,13,12,11} python; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "aiogpu needs Python 3.11 or newer. Install it, or name it in PYTHON."
}

make_venv() {
    "$python" -c 'import pip' 2>/dev/null && return
    local base
    base=$(find_python) || exit
    say "Making $venv"
    rm -f "$venv"/.installed-*
    # Debian and Ubuntu ship Python without the part that makes environments.
    if ! "$base" -c 'import ensurepip' 2>/dev/null; then
        apt_install "$("$base" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')" ||
            fail "$base can't make environments. Install its venv package."
    fi
    "$base" -m venv "$venv"
}

pip_get() { "$python" -m pip install -q --disable-pip-version-check "$@" >&2; }

# Installs the project with one extra, unless that was done from this very pyproject.toml.
pip_install() {
    local extra=$1 notice=${2:-} stamp=$venv/.installed-$1 state
    state="$root $(cksum <"$root/pyproject.toml")"
    [ "$(cat "$stamp" 2>/dev/null)" = "$state" ] && return
    say "Installing .[$extra] into $venv${notice:+. $notice}"
    (cd "$root" && pip_get -e ".[$extra]") && echo "$state" >"$stamp"
}

# Takes an extra and a notice.
install_project() {
    make_venv
    get_compiler "$python"
    pip_install "$@"
    core_is_fresh "$python" || has_cython "$python" || pip_get 'cython>=3.1' 'setuptools>=77'
    build_core "$python"
    check_command
}

# Fails if this is not Debian or Ubuntu, or if we can't become root.
apt_install() {
    has apt-get || return
    local sudo="" name known=()
    if [ "$(id -u)" != 0 ]; then
        has sudo || return
        sudo="sudo -n"
        [ -t 0 ] && sudo=sudo # somebody is there to type a password
    fi
    say "Installing system packages with ${sudo:+sudo }apt-get: $*"
    $sudo true || return
    $sudo apt-get update -qq >&2 || say "Going on with the package lists at hand."
    for name in "$@"; do
        if LC_ALL=C apt-cache policy "$name" | grep 'Candidate: [0-9]' >/dev/null; then
            known+=("$name")
        else
            say "This system has no package $name."
        fi
    done
    [ ${#known[@]} -gt 0 ] &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            --no-upgrade -o DPkg::Lock::Timeout=300 "${known[@]}" >/dev/null
}

# Or a broken package would pass for a missing driver.
check_command() { aiogpu --version >/dev/null || fail "aiogpu does not start; see above."; }

# Whether a kernel runs on any device, or with an argument, on any device of that backend.
works() { aiogpu doctor ${1:+--backend "$1"} >/dev/null 2>&1; }

install_cpu_extra() {
    pip_install cpu "It is Intel's OpenCL runtime for CPUs: near 1 GB, under Intel's own licence."
}

give_up() {
    aiogpu doctor >&2 || true
    fail "$@"
}

has_validation_layer() {
    local folder
    for folder in /usr/share /usr/local/share /etc "${VULKAN_SDK:-/usr}/share"; do
        [ -f "$folder/vulkan/explicit_layer.d/VkLayer_khronos_validation.json" ] && return
    done
    [ -n "${VK_LAYER_PATH:-}${VK_ADD_LAYER_PATH:-}" ]
}

cuda_extra() {
    local driver
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || true
    if [[ $driver =~ ^[0-9]+ ]] && [ "${BASH_REMATCH[0]}" -lt 580 ]; then
        echo cuda12
    else
        echo cuda
    fi
}

set_up_demo() {
    install_project demo "The first time, it compiles for a minute or two."
    if ! has glslangValidator && ! has glslc && [[ $(aiogpu devices --json) == *'"vulkan"'* ]]; then
        pip_install slang "Vulkan needs its GLSL compiler." || say "Going on without it."
    fi
    if has nvidia-smi && ! "$python" -c 'import cuda.bindings' 2>/dev/null; then
        pip_install "$(cuda_extra)" "It has NVIDIA's compiler." || say "Going on without CUDA."
    fi
    works && return
    say "No device works yet, so one that runs on the CPU is needed."
    apt_install "${opencl_packages[@]}" "${vulkan_packages[@]}" && works && return
    install_cpu_extra && works && return
    give_up "No device could be set up."
}

set_up_tests() {
    install_project test "The first time, this takes some minutes."
    local tools=() drivers=()
    has git || tools+=(git)
    has glslangValidator || tools+=(glslang-tools)
    has glslc || tools+=(glslc)
    has spirv-val || tools+=(spirv-tools)
    has chromium || has chromium-browser || tools+=(chromium)
    [ "${AIOGPU_TEST_VALIDATION:-1}" = 0 ] || has_validation_layer ||
        tools+=(vulkan-validationlayers)
    works opencl || drivers+=("${opencl_packages[@]}")
    works vulkan || drivers+=("${vulkan_packages[@]}")
    local missing="${drivers[*]:-} ${tools[*]:-}"
    [ "$missing" = " " ] && return
    # shellcheck disable=SC2086  # a list of package names
    apt_install $missing || say "Some tests will fail without the like of Debian's: $missing"
    works opencl || { install_cpu_extra && works opencl; } || give_up "The tests need OpenCL."
    works vulkan || give_up "The tests need Vulkan."
}
