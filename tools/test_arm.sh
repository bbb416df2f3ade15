#!/usr/bin/env bash
# The steps of `make test-arm`, which runs the tests marked `arm` on Debian's arm64 Python under QEMU.
#   test_arm.sh fetch
#   test_arm.sh libraries
#   test_arm.sh neoverse-n1|cortex-a72 [pytest's options]
# Everything, QEMU included, is unpacked into .venv-arm. It needs no root, and leaves the system as it is.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/.venv-arm
root=$folder/root

# Arguments: a Debian architecture, a folder, and the packages to unpack there with all that they depend on.
unpack() {
  local state=$folder/apt package
  rm -rf "$state" "$2"
  mkdir -p "$state"/{lists,archives}/partial "$2"
  touch "$state/status"
  # The system's package sources, with lists of our own and none of the system's hooks.
  cat > "$state/apt.conf" << END
#clear APT::Architectures;
#clear APT::Update;
APT { Architecture "$1"; Architectures { "$1"; }; Sandbox::User "$(id -un)"; };
Dir { State "$state"; State::status "$state/status"; Cache "$state"; };
END
  apt-get -qq -c "$state/apt.conf" update
  apt-get -qq -c "$state/apt.conf" install --download-only --no-install-recommends "${@:3}"
  for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$2"; done
  rm -r "$state"
}

fetch() {
  if ! command -v apt-get > /dev/null; then
    echo "make test-arm needs Debian 12 or later, but apt-get was not found" >&2
    exit 1
  fi
  echo "Fetching QEMU, Python and wheels into $folder"
  unpack "$(dpkg --print-architecture)" "$folder/emulators" qemu-user-static
  cp "$folder/emulators/usr/bin/qemu-aarch64-static" "$folder/qemu"
  cp "$folder/emulators/usr/bin/qemu-x86_64-static" "$folder/qemu-x86_64"
  rm -r "$folder/emulators"
  unpack "$(dpkg --print-architecture)" "$folder/binutils" binutils-aarch64-linux-gnu
  # Programs outside it would load this C library in place of their own.
  rm -f "$folder"/binutils/usr/lib/*/lib{c,m,dl,pthread,rt,util,gcc_s,stdc++,z}.so*

  unpack arm64 "$root" python3 libstdc++6
  # Debian 13 keeps the loader under /usr.
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
  # With -0 this wrapper is `sys.executable`, so child processes are emulated too.
  cat > "$root/usr/bin/python" << 'END'
#!/bin/sh
root=${0%/usr/bin/*}
exec "$root/../qemu" -L "$root" -0 "$0" "${0}3" "$@"
END
  chmod +x "$root/usr/bin/python"

  local version
  version=$(readlink "$root/usr/bin/python3")
  .venv/bin/python -m pip install --quiet --target "$root/usr/lib/python3/dist-packages" --only-binary :all: \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    . hypothesis pytest
}

# Arguments: QEMU's name for a processor, its part number, how it should multiply bytes, and pytest's arguments.
run() {
  local view=$folder/$1
  # LLVM identifies the processor from /proc/cpuinfo, and QEMU 7 would show it the host's.
  mkdir -p "$view/proc"
  printf 'processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: %s\n' "$2" > "$view/proc/cpuinfo"
  ln -sf ../root/{etc,lib,usr} "$view"
  export QEMU_CPU=$1 PYTHONPATH=$PWD/src OPFORGE_CACHE_DIR=$folder/kernels
  "$view/usr/bin/python" -c "
import platform
from opforge.kernels.cpu.runtime.processor import byte_products, host, vector_unit
found = platform.machine(), host().name, byte_products(vector_unit())
print(*found)
if found != ('aarch64', '$1', '$3'):
    raise SystemExit('expected aarch64 $1 $3')"
  # pytest fails when it selects no test.
  "$view/usr/bin/python" -m pytest -q -m arm "${@:4}"
}

# Emulated compiling is slow, so the processors divide the kernels between them. Both run int8.
case ${1-} in
  fetch) fetch ;;
  libraries) OPFORGE_TEST_EMULATORS=$folder .venv/bin/python -m pytest -q tests/frames/test_emulated.py ;;
  neoverse-n1) run "$1" 0xd0c sdot tests/kernels --ignore tests/kernels/test_movement.py -k "not plain" "${@:2}" ;;
  cortex-a72) run "$1" 0xd08 plain tests/kernels/test_{int8,movement}.py tests/test_registry.py tests/compiler/test_resident.py "${@:2}" ;;
  *) echo "usage: $0 fetch|libraries|neoverse-n1|cortex-a72" >&2 && exit 2 ;;
esac
