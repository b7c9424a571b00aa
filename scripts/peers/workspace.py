"""The directory that holds the peers' environment and models, and how to start a process in it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from .catalog import Model

SCRIPTS = Path(__file__).resolve().parent.parent
LLAMA_CPP_PYTHON = "0.3.38"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def venv(self) -> Path:
        return self.root / "venv"

    @property
    def llama_source(self) -> Path:
        return self.root / "src" / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"

    def model_dir(self, model: Model, engine: str) -> Path:
        return self.root / "models" / model.name / engine

    def checkpoint(self, model: Model) -> Path:
        """Return the folder of the fp32 copy that every converter starts from."""
        return self.model_dir(model, "checkpoint")

    def python(self, peers: bool) -> str:
        return str(self.venv / "bin" / "python") if peers else sys.executable

    def environ(self, peers: bool) -> dict[str, str]:
        """Return the variables for a child process in the peers' environment, or in the caller's own."""
        paths = [SCRIPTS, self.llama_source] if peers else [SCRIPTS, SCRIPTS.parent, os.environ.get("PYTHONPATH")]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "LLAMA_CPP_LIB_PATH": str(self.llama_source / "build" / "bin"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.root / "inductor"),
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TRANSFORMERS_VERBOSITY": "error",
        }
