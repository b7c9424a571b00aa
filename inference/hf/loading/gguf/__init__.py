"""Opens llama.cpp's GGUF files. Only `locate` may be imported before one is opened: the rest imports `gguf`."""
