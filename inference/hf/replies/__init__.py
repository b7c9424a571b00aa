"""The reasoning, content and tool calls of an assistant's reply."""
