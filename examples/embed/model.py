"""Reads a sentence-transformers model, from a folder or the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer, Truncation

from . import kernels
from .weights import Weights, arrange, shapes

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
# What the kernels take for granted.
ARCHITECTURE = {
    "model_type": "bert",
    "hidden_size": kernels.WIDTH,
    "num_attention_heads": kernels.HEADS,
    "intermediate_size": kernels.INNER,
    "hidden_act": "gelu",
    "layer_norm_eps": kernels.EPSILON,
    "position_embedding_type": "absolute",
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: CompiledTokenizer
    limit: int  # tokens, with the two that open and close a sentence
    lowers: bool

    def tokenise(self, texts: list[str]) -> tuple[list[list[int]], list[bool]]:
        """Each text's ids, and whether it was cut short. Slow: call it in a thread."""
        texts = [text.strip().lower() if self.lowers else text.strip() for text in texts]
        # In place of the file's own 128 tokens, as in sentence-transformers. One more shows a cut.
        truncation = Truncation(self.limit + 1)
        encodings = self.tokenizer.encode_batch(texts, padding=None, truncation=truncation)
        found = [encoding.ids for encoding in encodings]
        kept = [ids[:-1][: self.limit - 1] + ids[-1:] for ids in found]
        return kept, [len(ids) > self.limit for ids in found]


def read_model(model: str) -> tuple[Vocabulary, Weights]:
    """Refuses a model that the kernels would get wrong. Slow: call it in a thread."""

    def path(name: str) -> Path:
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    def settings(name: str) -> Any:
        return json.loads(path(name).read_text("utf-8"))

    def require(what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise ValueError(f"{model}: {what} is {found!r}, and this example needs {wanted!r}")

    config = {"position_embedding_type": "absolute", **settings("config.json")}
    for name, wanted in ARCHITECTURE.items():
        require(name, config.get(name), wanted)
    modules = [module["type"].rpartition(".")[2] for module in settings("modules.json")]
    steps = [name for name in modules if name != "Normalize"]
    require("the list of modules", steps, ["Transformer", "Pooling"])
    pooling = settings("1_Pooling/config.json")
    modes = [name for name in pooling if name.startswith("pooling_mode") and pooling[name]]
    require("the pooling", modes, ["pooling_mode_mean_tokens"])

    layers, words = config["num_hidden_layers"], config["vocab_size"]
    places, tensors = config["max_position_embeddings"], load_file(path("model.safetensors"))
    for name, shape in shapes(layers, words, places).items():
        require(f"the shape of {name}", tensors[name].shape if name in tensors else None, shape)
    if places < kernels.LONGEST:  # a bucket's padding has positions too
        raise ValueError(f"{model} has {places} positions, and needs {kernels.LONGEST} or more")

    tokenizer = Tokenizer.from_file(path("tokenizer.json")).compile()
    text = settings("sentence_bert_config.json")
    limit = min(text["max_seq_length"], kernels.LONGEST)
    return Vocabulary(tokenizer, limit, text.get("do_lower_case", False)), arrange(tensors, layers)
