"""The transformer, written once from the ops. It has no branch on device or family."""
