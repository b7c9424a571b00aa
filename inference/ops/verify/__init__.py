"""The kernel check: before a build first runs on a GPU model, each of its kernels is compared with torch."""
