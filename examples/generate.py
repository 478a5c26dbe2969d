"""Answer a prompt with a model folder in onnxruntime-genai.

python examples/generate.py FOLDER "What is the capital of France?"
"""

import json
import sys
from pathlib import Path

import onnxruntime_genai as genai

folder, question = sys.argv[1:]
config = genai.Config(folder)
if json.loads(Path(folder, "genai_config.json").read_text(encoding="utf-8"))["model"]["type"] == "granitemoe":
    config.overlay('{"model": {"type": "granite"}}')  # mobius writes a type that onnxruntime-genai 0.18 lacks
model = genai.Model(config)
tokenizer = genai.Tokenizer(model)
prompt = tokenizer.encode(
    tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}]), add_generation_prompt=True)
)
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=len(prompt) + 64, do_sample=False)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
