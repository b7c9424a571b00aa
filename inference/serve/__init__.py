"""An HTTP server with OpenAI's routes. One thread speaks HTTP and turns text into tokens; another runs the model."""
