"""The benchmark harness: times this library beside other engines, and writes the figures in the docs."""
