"""Quantise a checkpoint with exllamav3's converter, and save that engine's own log-probabilities beside the pack.

make_pack.py SOURCE OUT [converter flags]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from exllamav3 import Config, Model
from exllamav3.conversion.convert_model import main, parser, prepare

source, out, *flags = sys.argv[1:]
arguments, state, ready, error = prepare(parser.parse_args(["-i", source, "-o", out, "-w", tempfile.mkdtemp(), *flags]))
assert ready, error
main(arguments, state)
config = Config.from_directory(out)
model = Model.from_config(config)
model.load()
expected = json.loads(Path(source, "expected.json").read_text())
ids = torch.tensor([expected["token_ids"]])
with torch.inference_mode():
    logits = model.forward(ids, {"attn_mode": "flash_attn_nc"})[0, :-1, : config.vocab_size].float().cpu()
logprobs = logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
expected |= {"converter_flags": flags, "logprobs": [round(v, 4) for v in logprobs.tolist()]}
Path(out, "expected.json").write_text(json.dumps(expected))
distance = (logprobs - torch.tensor(expected["unquantized"])).abs().mean()
print(f"PACK {out}: {distance:.3f} from the unquantized model; spread {logprobs.std():.2f}")
