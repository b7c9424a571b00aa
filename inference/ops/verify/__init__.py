"""The kernel check: before a build first runs on a kind of GPU, each of its kernels is compared with torch."""
