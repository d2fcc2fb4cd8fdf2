"""Prints the median milliseconds from source to kernel, on a hit in CuPy's disk cache.

gpu_cache.rs runs this with the sources as arguments, and with an empty CUPY_CACHE_DIR.
"""

import statistics
import sys
import time

import cupy

sources = sys.argv[1:]
for source in sources:
    cupy.RawModule(code=source).get_function("scalars")

times, kept = [], []
for _ in range(5):
    # Without this CuPy would hand back the loaded module, and never read its cache.
    cupy.clear_memo()
    for source in sources:
        start = time.perf_counter()
        kept.append(cupy.RawModule(code=source).get_function("scalars"))
        times.append(time.perf_counter() - start)
print(statistics.median(times) * 1e3)
