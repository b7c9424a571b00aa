#!/bin/sh
# Usage: install.sh FOLDER REQUIREMENT...
# Unpacks Debian's AArch64 Python into FOLDER, with our dependencies and the requirements. It needs no root.
set -eu
mkdir "$1"
root=$(realpath "$1")
shift

mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State="$root/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$root/apt" "$@"
}
arm_apt update
arm_apt install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
rm -r "$root/apt"
cp tests/arm/python "$root/usr/bin/python"

# The host's pip chooses AArch64 wheels. ninja starts the cross compiler, so it is the host's too.
python3 -m venv "$root/host"
pip_install() { "$root/host/bin/python" -m pip install --disable-pip-version-check --no-compile -q "$@"; }
pip_install ninja
mkdir -p "$root/usr/local/bin"
ln -s ../../../host/bin/ninja "$root/usr/local/bin/ninja"
python3 - >"$root/requirements.txt" <<'END'
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")
END
version=$("$root/usr/bin/python" -c "import platform; print(platform.python_version())")
pip_install --target "$root/usr/lib/python3/dist-packages" --only-binary=:all: --python-version "$version" \
    --platform manylinux2014_aarch64 $(seq -f "--platform manylinux_2_%g_aarch64" 17 36) \
    -r "$root/requirements.txt" "$@"

# torch crashes on the host's /proc/cpuinfo, which qemu 7 passes through unless the root has one. This one names a
# Cortex-A53 for each core and no features: those come from getauxval, which follows QEMU_CPU.
mkdir -p "$root/proc"
core='CPU implementer : 0x41\nCPU architecture : 8\nCPU variant : 0x0\nCPU part : 0xd03\nCPU revision : 4'
printf "processor : %s\n$core\n\n" $(seq 0 $(($(nproc --all) - 1))) >"$root/proc/cpuinfo"
