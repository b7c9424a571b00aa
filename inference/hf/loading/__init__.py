"""From a checkpoint or a packed folder to an engine, and back to a packed folder."""
