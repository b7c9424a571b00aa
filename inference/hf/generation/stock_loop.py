"""The way back to transformers' own generation loop, for requests that ours cannot serve."""

import sys

from ...engine.runner import Runner


class NeedsStockLoop(Exception):
    """Raised before any token is generated or streamed. Its message is the reason."""

    def report(self, runner: Runner) -> None:
        if runner.model.target.flags.verbose:
            print(f"fused-inference: generate runs transformers' loop, because of {self}", file=sys.stderr)
