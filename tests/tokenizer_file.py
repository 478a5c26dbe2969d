import json
import string


def write_tokenizer(folder):
    """One token a printable character, which fits the fixtures' vocabularies."""
    vocabulary = {character: index for index, character in enumerate(string.printable)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
