"""Process-wide settings of the tests, applied before any library reads them."""

import gc
import os

# Imports and tracing allocate millions of objects, and the default threshold repeatedly scans them for cycles.
gc.set_threshold(200_000)

# httpcore2 2.19 passes the connect timeout to epoll, which raises OverflowError above 2**31 milliseconds.
MAX_HUB_TIMEOUT_SECONDS = 86_400
for variable_name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if int(os.environ.get(variable_name) or 0) > MAX_HUB_TIMEOUT_SECONDS:
        os.environ[variable_name] = str(MAX_HUB_TIMEOUT_SECONDS)

# The test models are tiny, so LLVM's passes and MLIR's emitters take longer than the execution time that they save.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false",
)
