#!/usr/bin/env bash
# Makes the compiled files in this folder. NVCC_12 and NVCC_13 name two versions of nvcc, and
# python3 must have Triton. The committed files are from nvcc 12.0, nvcc 13.0 and Triton 3.9.
set -euo pipefail
cd "$(dirname "$0")"

"$NVCC_12" -ptx -arch=compute_70 -lineinfo kernels.cu -o nvcc12.ptx
"$NVCC_13" -ptx -arch=compute_100 kernels.cu -o nvcc13.ptx
python3 triton_add.py >triton.ptx
# Line information names local folders. Triton also spells them out in the bytes of a debug section.
sed -i "s|$PWD|data|g; s|$(dirname "$NVCC_12")|cuda|g" nvcc12.ptx triton.ptx
sed -i '/^[[:space:]]*\.b8 [0-9]/d' triton.ptx

"$NVCC_12" -rdc=true -arch=compute_70 -fatbin twice.cu -o twice.fatbin
"$NVCC_12" -rdc=true -arch=compute_70 -c twice.cu -o twice.o
rm -f libtwice.a
ar rcD libtwice.a twice.o
"$NVCC_12" -rdc=true -arch=sm_70 -cubin twice.cu -o twice_sm70.cubin
"$NVCC_13" -rdc=true -arch=sm_100 -cubin twice.cu -o twice_sm100.cubin
