from ..multimodal.conftest import no_silent_detour

__all__ = ["no_silent_detour"]
