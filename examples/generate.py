"""Answer a prompt with a model folder in onnxruntime-genai.

python examples/generate.py FOLDER "What is the capital of France?"
"""

import json
import sys
from pathlib import Path

import onnxruntime_genai as genai

folder, question = sys.argv[1:]
model = genai.Model(folder)
tokenizer = genai.Tokenizer(model)
try:
    messages = json.dumps([{"role": "user", "content": question}])
    question = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
except RuntimeError as error:  # a base model has none, and continues the text
    print(f"no chat template: {error}", file=sys.stderr)
prompt = tokenizer.encode(question)
limits = json.loads(Path(folder, "genai_config.json").read_bytes())["model"]
window = limits["decoder"].get("sliding_window", {}).get("window_size", 0)  # such a cache needs room for all of it
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=min(max(len(prompt) + 64, window), limits["context_length"]), do_sample=False)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
