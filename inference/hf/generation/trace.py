"""What one run of our loop leaves behind, so that its tokens can be aligned with the audio afterwards."""

from collections.abc import Callable

from ...engine.request import Prompt, Request


class Trace:
    def __init__(self) -> None:
        self.prompts: list[Prompt] = []
        """Each input's prompt, which holds the encoder's keys."""
        self.first_beam: Callable[[int], list[int]] | None = None
        """After a beam search: the tokens of the first input's best running beam, when it had so many."""

    def record(self, request: Request, beams: int = 1, first_beam: Callable[[int], list[int]] | None = None) -> None:
        self.prompts, self.first_beam = [sequence.prompt for sequence in request.sequences[::beams]], first_beam
