"""Services and pipelines, built on the public interface alone."""
