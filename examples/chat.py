"""Chat with a model from onnxruntime-genai's builder, as docs/chat.md describes. Ctrl-D ends it.

uv run --group examples examples/chat.py FOLDER
"""

import json
import sys

import onnxruntime_genai as og

import tvm_ep

LONGEST_CHAT, LONGEST_ANSWER = 4096, 256  # tokens

if len(sys.argv) != 2:
    sys.exit(__doc__)

og.disable_telemetry_events()
og.register_execution_provider_library("tvm_ep", tvm_ep.get_library_path())
config = og.Config(sys.argv[1])
config.clear_providers()
config.append_provider("tvm")
model = og.Model(config)

tokenizer = og.Tokenizer(model)
parameters = og.GeneratorParams(model)
parameters.set_search_options(max_length=LONGEST_CHAT, do_sample=False)

messages = []
print("> ", end="", flush=True)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    generator, stream = og.Generator(model, parameters), tokenizer.create_stream()
    generator.append_tokens(tokenizer.encode(prompt))
    pieces = []
    while len(pieces) < LONGEST_ANSWER:
        generator.generate_next_token()
        if generator.is_done():
            break
        pieces.append(stream.decode(generator.get_next_tokens()[0]))
        print(pieces[-1], end="", flush=True)
    messages.append({"role": "assistant", "content": "".join(pieces)})
    print("\n> ", end="", flush=True)
