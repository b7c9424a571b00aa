"""The methods and parameters that are replaced in a converted model, and the checks that nothing else has changed."""
