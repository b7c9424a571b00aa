"""An HTTP server with OpenAI's routes. One thread handles HTTP and tokenization; another runs the model."""
