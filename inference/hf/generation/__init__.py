"""`generate` on a converted model."""
