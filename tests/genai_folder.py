"""A mobius export from the fixtures, with the genai_config.json that mobius writes for it."""

import json
import shutil

import onnx
from tokenizer_file import write_tokenizer


def write_folder(model, folder, model_type="qwen3_moe", providers=(), **search):
    shutil.copytree(model.parent, folder, ignore=shutil.ignore_patterns("case.json", "feeds.npz"))
    graph = onnx.load(model, load_external_data=False).graph
    names = [value.name for value in graph.input]
    caches = [value.type.tensor_type.shape.dim for value in graph.input if value.name.endswith(".key")]
    vocabulary = graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    decoder = {
        "session_options": {"log_id": "mine", "provider_options": list(providers)},
        "filename": "model.onnx",
        "head_size": caches[0][3].dim_value,
        "num_key_value_heads": caches[0][1].dim_value,
        "num_hidden_layers": len(caches),
        "inputs": {name: name for name in names if not name.startswith("past")},
    }
    content = {"type": model_type, "context_length": 64, "vocab_size": vocabulary, "eos_token_id": 2}
    write_config(folder, {"model": content | {"decoder": decoder}, "search": search})
    write_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    return folder


def read_config(folder):
    return json.loads((folder / "genai_config.json").read_bytes())


def write_config(folder, content):
    (folder / "genai_config.json").write_text(json.dumps(content))
