#!/usr/bin/env bash
# Runs a command where Arm programs start like any others, under the qemu that
# `scripts/install-arm.sh` has installed. QEMU_CPU chooses the CPU model.
#
# qemu is registered in a binfmt_misc that belongs to a new user namespace, so the machine's own
# table stays as it is. That needs Linux 6.7 or later, but not root.
set -euo pipefail
tools=$(cd "$(dirname "$0")/../.." && pwd)/.tools/arm
# qemu can look for Arm's system libraries under a prefix, but it holds a lock for each such lookup.
# A child that another thread forks at that moment hangs when it opens a file. The prefix / turns
# the lookups off. So each Arm program must name ARM_LOADER as its loader, which then finds the
# libraries by LD_LIBRARY_PATH. This machine's own programs skip those of another architecture.
export QEMU_LD_PREFIX=/
libraries=$tools/python/aarch64-conda-linux-gnu/sysroot/lib64
export ARM_LOADER=$libraries/ld-linux-aarch64.so.1
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export QEMU_CPU=${QEMU_CPU:-neoverse-n1}
export CC=$tools/gcc/bin/aarch64-conda-linux-gnu-gcc
# qemu would write the core of a crashed program into the working folder.
ulimit -c 0

# The start of the ELF header of an aarch64 program. The flag P keeps argv[0].
magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
rule=":aarch64:M::$magic:$mask:$tools/qemu/bin/qemu-execve-aarch64:P"

# shellcheck disable=SC2016
exec unshare --user --map-root-user --mount bash -ec '
    mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
    printf %s "$1" > /proc/sys/fs/binfmt_misc/register
    exec "${@:2}"' bash "$rule" "$@"
