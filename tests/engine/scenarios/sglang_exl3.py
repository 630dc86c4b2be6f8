"""What the tests of EXL3 ask of SGLang's server, besides scores."""

import base64
import io

import torch
from PIL import Image

from .sglang_server import serving


def reload(model, other, prompt, flags):
    """The scores at the start, with ``other``'s weights, and with the first ones again. Then it tries their twin."""
    with serving(model, flags) as server:
        steps = [server.score(prompt)]
        for path in (other, model):
            assert server.ask("update_weights_from_disk", model_path=str(path))["success"]
            steps.append(server.score(prompt))
        try:
            answer = server.ask("update_weights_from_disk", model_path=str(model / "twin"))
        except ConnectionError:  # SGLang 0.5.23 stops after any failed update, since it rolls back to the new files
            return steps, "the server stopped"
        return [*steps, server.score(prompt)], answer["message"]


def describe_pictures(model):
    """For each of two pictures, the log-probabilities of 100 tokens as the answer's first."""
    noise = (torch.rand(2, 4, 4, 3, generator=torch.Generator().manual_seed(0)) * 255).byte().numpy()
    question = {"text": "<|vision_start|><|image_pad|><|vision_end|>def describe(self, picture): return"}
    question |= {"return_logprob": True, "token_ids_logprob": [*range(100)]}
    question["sampling_params"] = {"max_new_tokens": 2, "ignore_eos": True}  # the second takes a decoding step
    rows = []
    with serving(model, ["--mm-attention-backend", "sdpa"]) as server:
        for pixels in noise:
            Image.fromarray(pixels).resize((64, 64), Image.NEAREST).save(file := io.BytesIO(), "png")
            picture = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            answer = server.ask("generate", image_data=picture, **question)
            assert "meta_info" in answer, answer
            rows.append([entry[0] for entry in answer["meta_info"]["output_token_ids_logprobs"][0]])
    return torch.tensor(rows)
