"""The native translator: kernels become host code through LLVM, as in an emulator's JIT."""
