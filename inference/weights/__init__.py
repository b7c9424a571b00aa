"""Weight formats, packing, and the store that holds a model's packed weights by name."""
