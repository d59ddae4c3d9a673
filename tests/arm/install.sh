#!/bin/sh
# Unpacks an aarch64 Python and its wheels into a folder, with a `python` that runs it under qemu.
# Usage: install.sh FOLDER PYTHON, where PYTHON is this machine's, whose versions of the libraries are taken.
set -eu
for tool in qemu-aarch64 mmdebstrap; do
    command -v $tool >/dev/null || { echo "$tool is missing: apt-get install qemu-user mmdebstrap" >&2; exit 1; }
done
mkdir -p "$1"
folder=$(realpath "$1") host_python=$2 release=trixie version=3.13
rm -rf "$folder/python" "$folder/root" "$folder/packages"

# This variant only unpacks, so it needs no root, and runs none of the packages' scripts.
mmdebstrap --variant=extract --mode=chrootless --skip=check/qemu --architectures=arm64 \
    --include=python$version,libstdc++6,libgomp1 $release "$folder/root"

install() {
    "$host_python" -m pip install --quiet --no-compile --target "$folder/packages" --only-binary :all: \
        --python-version $version --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$@"
}
"$host_python" -m pip freeze --exclude-editable >"$folder/versions.txt"
install -c "$folder/versions.txt" huggingface_hub hypothesis llvmlite numba numpy pytest rich safetensors tomli-w typer \
    jinja2 networkx sympy
# Later builds for aarch64 need several GB of CUDA libraries. pip would pick this one's dependencies for x86.
install --no-deps torch==2.10.0

# The loader is called by name, since qemu's own prefix would also hide this machine's /tmp and /etc.
# The CPU has the instruction set of the Kunpeng 920 in Ascend hosts, ARMv8.2. QEMU_CPU names another.
cat >"$folder/python" <<SCRIPT
#!/bin/sh
here=\$(dirname "\$(realpath "\$0")")
libraries=\$here/root/usr/lib/aarch64-linux-gnu
export PYTHONHOME="\$here/root/usr" PYTHONPATH="\$here/packages\${PYTHONPATH:+:\$PYTHONPATH}"
export QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE  # one names an x86 CPU; compiling each import anew takes minutes
exec qemu-aarch64 "\$libraries/ld-linux-aarch64.so.1" --library-path "\$libraries" --argv0 "\$here/python" \\
    "\$PYTHONHOME/bin/python$version" "\$@"
SCRIPT
chmod +x "$folder/python"
