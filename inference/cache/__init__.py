"""The KV cache and recurrent state: their memory layouts, the prefix cache, and the manager that owns them."""
