"""What the tests of SGLANG_INT8_LM_HEAD ask of a server."""

import base64
import pickle
from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file

from .real_models import downloaded
from .sglang_server import serving


def complete(name, text):
    with serving(downloaded(name)) as server:
        answer = server.ask("v1/completions", model="default", prompt=text, max_tokens=6, temperature=0, logprobs=5)
        return answer["choices"][0]


def start(model, flags):
    with serving(model, flags) as server:
        return server.ask("model_info")


def draft(model, prompt, tokens, flags):
    """The greedy continuation, and in how many steps the model verified it."""
    with serving(model, flags) as server:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        answer = server.ask("generate", input_ids=prompt, sampling_params=sampling)
        return {"tokens": answer["output_ids"], "steps": answer["meta_info"]["spec_verify_ct"]}


def send(server, tensors, **options):
    """Update some tensors in a session, as an RL trainer does."""
    payload = base64.b64encode(pickle.dumps(list(tensors.items()))).decode()
    assert server.ask("begin_weight_update", selector="all")["success"]
    answer = server.ask("update_weights_from_tensor", serialized_named_tensors=[payload], **options)
    assert server.ask("end_weight_update", selector="all")["success"]
    return answer


def update(model, other, prompt, flags):
    """Scores with ``other``'s weights from disk, the first ones as tensors, and ``other``'s after releasing memory."""
    tensors = load_file(Path(model, "model.safetensors"))
    with serving(model, flags) as server:
        steps = {"start": server.score(prompt)}
        assert server.ask("update_weights_from_disk", model_path=other)["success"]
        steps["disk"] = server.score(prompt)
        assert send(server, tensors)["success"]
        steps["tensors"] = server.score(prompt)
        server.ask("release_memory_occupation", tags=["weights"])
        server.ask("resume_memory_occupation", tags=["weights"])
        assert server.ask("update_weights_from_disk", model_path=other)["success"]
        steps["resumed"] = server.score(prompt)
        name = "lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"
        steps["direct answer"] = send(server, {name: F.pad(tensors[name], (0, 0, 0, 24))}, load_format="direct")
        steps["direct"] = server.score(prompt)
        return steps


def readers(modules):
    import sglang
    from sglang.forkq_kernels.adapters.sglang.int8_head_readers import file_reads_weight

    return {name for name in modules if file_reads_weight(f"{sglang.__path__[0]}/srt/models/{name}.py")}
