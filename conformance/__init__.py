"""Trains well-known PyTorch models through the bridge, and compares everything with PyTorch."""

import jax

#: XLA's flags for programs that run once, where compiling quickly matters more than running so.
QUICK_COMPILE = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
