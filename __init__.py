"""ComfyUI's way in, when this repository is cloned into its custom_nodes folder. The package is in src/."""

import sys
from importlib import import_module
from pathlib import Path

_SOURCE = str(Path(__file__).resolve().parent / "src")

if __name__ == "stepfold":  # Python was started beside a clone, and took this folder for the package.
    sys.path.insert(0, _SOURCE)
    del sys.modules[__name__]
    import_module(__name__)
elif "folder_paths" in sys.modules:
    import torch

    if sys.version_info < (3, 12) or torch.__version__ < "2.11":  # pip has checked neither
        raise ImportError("stepfold needs Python 3.12 and torch 2.11, or later ones; update ComfyUI's")
    sys.path.insert(0, _SOURCE)
    from stepfold.adapters.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS  # noqa: F401
