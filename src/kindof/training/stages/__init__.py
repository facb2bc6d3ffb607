"""The training stages, which `kindof.training.pipeline` orders."""
