"""A web service that filters images on a GPU. Run it with `python -m examples.service`."""
