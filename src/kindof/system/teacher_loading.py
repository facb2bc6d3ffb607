"""Loading the weights of a `transformers` model without running remote code."""

from pathlib import Path
from typing import Any

import torch

from kindof.errors import KindofError, translate_read_errors


def load_teacher(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load the frozen `transformers` `model_class` from `directory`. Raises `KindofError` if invalid."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    message = f"the teacher in {directory} is damaged, or is not a {model_class.__name__}"
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides the report of unused video and text layers
    try:
        with translate_read_errors(message, Exception):
            model, report = model_class.from_pretrained(
                directory,
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation="sdpa",  # the config could name remote kernels to download and run
                dtype=torch.float32,
                output_loading_info=True,
                **options,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise KindofError(f"{message}: it has no weights for {min(report['missing_keys'])}")
    return model.eval().requires_grad_(False)
