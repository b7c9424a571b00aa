"""The methods and parameters that replace a converted model's own, and the watch on all the others."""
