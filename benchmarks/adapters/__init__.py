"""One module for each engine. Each is imported only in a worker process, whose environment has that engine."""
