"""The .kiln file and the native calling convention: the contract between the compiler and the runtime."""
