"""Quantizes the small Llama into an AutoRound INT4 checkpoint with block-FP8 layers, and back."""

import torch

from tests.engine import tiny_llama

BLOCK = GROUP = 128
# The first MLP is listed as 16-bit, as AutoRound left it. The other FP8 layers are unlisted, inside a quantized block.
LISTED = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]
FP8 = [*LISTED, "model.layers.1.mlp.down_proj", *(f"model.layers.1.self_attn.{name}_proj" for name in "qkv")]
QUANTIZATION = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "bits": 4,
    "group_size": GROUP,
    "sym": True,
    "data_type": "int",
    "block_name_to_quantize": "model.layers",
}


def int4(weight):
    """Symmetric GPTQ tensors, and the weight that they stand for."""
    rows, columns = weight.shape
    groups = weight.float().T.reshape(-1, GROUP, rows)
    scales = (groups.abs().amax(1, keepdim=True) / 7).bfloat16()
    levels = (groups / scales).round().clamp(-8, 7)
    nibbles = (levels + 8).long().view(-1, 8, rows) << torch.arange(0, 32, 4)[:, None]
    tensors = {
        "qweight": nibbles.sum(1).int(),
        "scales": scales[:, 0].half(),
        "qzeros": torch.full((columns // GROUP, rows // 8), 0x77777777, dtype=torch.int32),
    }
    return tensors, (levels * scales).view(columns, rows).T


def fp8(weight):
    """Block-FP8 tensors and their weight. The blocks get very different sizes, so that a misplaced scale shows."""
    rows, columns = weight.shape
    blocks = weight.float().view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    blocks = blocks * torch.linspace(0.3, 1.5, blocks[:, 0, :, 0].numel()).view(len(blocks), 1, -1, 1)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": values.view(rows, columns), "weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, (values.float() * scales).view(rows, columns)


def quantized(fp8_layers=FP8):
    """The checkpoint's tensors, and those of the bf16 model that it equals."""
    stored, reference = {}, tiny_llama.weights()
    for name, weight in list(reference.items()):
        module = name.removesuffix(".weight")
        if module.endswith("_proj"):
            tensors, restored = (fp8 if module in fp8_layers else int4)(weight)
            stored |= {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}
            reference[name] = restored.bfloat16()
        else:
            stored[name] = weight
    return stored, reference


def save(folder, tensors, listed=LISTED):
    extra = {name: {"bits": 16, "data_type": "fp"} for name in listed}
    return tiny_llama.save(folder, tensors, quantization_config=QUANTIZATION | {"extra_config": extra})
