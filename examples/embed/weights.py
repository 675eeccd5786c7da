"""A BERT checkpoint's tensors, and the arrangement of them that the kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .kernels import INNER, LONGEST, WIDTH

Tensors = Mapping[str, np.ndarray]

# Each has a weight of this shape, and a bias for each of its rows.
_LAYER = {
    "attention.self.query": (WIDTH, WIDTH),
    "attention.self.key": (WIDTH, WIDTH),
    "attention.self.value": (WIDTH, WIDTH),
    "attention.output.dense": (WIDTH, WIDTH),
    "attention.output.LayerNorm": (WIDTH,),
    "intermediate.dense": (INNER, WIDTH),
    "output.dense": (WIDTH, INNER),
    "output.LayerNorm": (WIDTH,),
}


@dataclass(frozen=True)
class Weights:
    embeddings: list[np.ndarray]  # words, places, and the normalisation's scale and shift
    layers: list[dict[str, list[np.ndarray]]]  # a weight and a bias for each step


def shapes(layers: int, vocabulary: int, places: int) -> dict[str, tuple[int, ...]]:
    """By the names that `transformers.BertModel` gives them."""
    found: dict[str, tuple[int, ...]] = {
        "embeddings.word_embeddings.weight": (vocabulary, WIDTH),
        "embeddings.position_embeddings.weight": (places, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
        "embeddings.LayerNorm.weight": (WIDTH,),
        "embeddings.LayerNorm.bias": (WIDTH,),
    }
    for layer in range(layers):
        for name, shape in _LAYER.items():
            found[f"encoder.layer.{layer}.{name}.weight"] = shape
            found[f"encoder.layer.{layer}.{name}.bias"] = shape[:1]
    return found


def random_tensors(layers: int, vocabulary: int) -> dict[str, np.ndarray]:
    """A checkpoint for tests and benchmarks, in which every tensor affects the result."""
    random = np.random.default_rng(0)
    return {
        name: 0.05 * random.standard_normal(shape, np.float32) + name.endswith("LayerNorm.weight")
        for name, shape in shapes(layers, vocabulary, LONGEST).items()
    }


def arrange(tensors: Tensors, layers: int) -> Weights:
    """Slow: call it in a thread."""

    def joined(kind: str, *names: str) -> np.ndarray:
        return np.concatenate([tensors[f"{name}.{kind}"] for name in names], dtype=np.float32)

    def pair(*names: str) -> list[np.ndarray]:
        return [joined("weight", *names), joined("bias", *names)]

    def layer(at: str) -> dict[str, list[np.ndarray]]:
        return {
            "qkv": pair(*(f"{at}.attention.self.{name}" for name in ("query", "key", "value"))),
            "merge": pair(f"{at}.attention.output.dense"),
            "first_norm": pair(f"{at}.attention.output.LayerNorm"),
            "widen": pair(f"{at}.intermediate.dense"),
            "narrow": pair(f"{at}.output.dense"),
            "second_norm": pair(f"{at}.output.LayerNorm"),
        }

    words, places, types = (
        joined("weight", f"embeddings.{name}_embeddings")
        for name in ("word", "position", "token_type")
    )
    places = places[:LONGEST] + types[0]  # a lone sentence's tokens all have the first type
    return Weights(
        [words, places, *pair("embeddings.LayerNorm")],
        [layer(f"encoder.layer.{number}") for number in range(layers)],
    )
