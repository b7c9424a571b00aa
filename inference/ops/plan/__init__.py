"""The ops of a transformer block. They work on a step's fp32 buffers, are recorded into plans, and are not public."""
