#!/usr/bin/env bash
# Makes DIR/python, a Python 3.12 for Windows (Wine) or for 64-bit Arm (QEMU) on Debian x86-64, with this checkout in it.
#
#     .ci/other_machine.sh windows|arm DIR
set -euo pipefail
kind=$1; mkdir -p "$2"; home=$(cd "$2" && pwd)
install=(python3 -m pip install --quiet --upgrade --no-compile --only-binary=:all: --python-version 3.12)
packages=(".[genai]" hypothesis pytest)

if [ "$kind" = windows ]; then
  command -v wine >/dev/null || { echo "install Wine first: apt-get install wine wine64" >&2; exit 2; }
  [ -d "$home/py" ] || micromamba create -qy --platform win-64 -p "$home/py" -c conda-forge python=3.12
  site=$home/py/Lib/site-packages
  install+=(--platform win_amd64 --target "$site")
  "${install[@]}" colorama "${packages[@]}"
  # Wine 8 lacks what these three call.
  rm -rf "$home/py/DLLs/_wmi.pyd" "$site"/tokenizers*
  "${install[@]}" --no-deps tokenizers==0.19.1
  printf 'import _winapi\ndel _winapi.CopyFile2\n' >"$site/sitecustomize.py"
  settings="WINEPREFIX='$home/prefix' WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n,b"
  eval "$settings wine winecfg -v win10"
  # Wine needs pipes for its standard streams.
  printf '#!/bin/bash\nset -o pipefail\n%s wine "%s" "$@" </dev/null 2>&1 | cat\n' "$settings" "$home/py/python.exe" >"$home/python"
else
  [ -d "$home/qemu" ] || micromamba create -qy -p "$home/qemu" -c conda-forge qemu-execve-aarch64
  [ -d "$home/py" ] || CONDA_OVERRIDE_GLIBC=2.36 micromamba create -qy --platform linux-aarch64 -p "$home/py" -c conda-forge python=3.12
  (cd "$home" && apt-get download -qq {libc6,libgcc-s1,libstdc++6}-arm64-cross && for deb in *.deb; do dpkg -x "$deb" root; done)
  "${install[@]}" --platform={manylinux_2_34,manylinux_2_28,manylinux2014}_aarch64 --target "$home/py/lib/python3.12/site-packages" "${packages[@]}"
  # A Neoverse V1 gets KleidiAI's kernels. -0 makes the script sys.executable, so that child processes are emulated too.
  printf '#!/bin/sh\nOPENBLAS_NUM_THREADS=1 PYTHONHOME="%s" exec "%s" -cpu neoverse-v1,sve=off -L "%s" -0 "$0" "%s" "$@"\n' \
    "$home/py" "$home/qemu/bin/qemu-execve-aarch64" "$home/root/usr/aarch64-linux-gnu" "$home/py/bin/python3.12" >"$home/python"
fi
chmod +x "$home/python"
