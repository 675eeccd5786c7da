"""aiogpu in Ray's workers: `python -m examples.on_ray.replicas` and `.batches`."""
