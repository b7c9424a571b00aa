"""The internal ops of a transformer block. They work on a step's fp32 buffers and are recorded into plans."""
