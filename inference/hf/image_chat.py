from .chat_messages import with_images

__all__ = ["with_images"]
