"""Small EXL3 checkpoints, each beside a twin that holds the same weights decoded to bf16."""

import itertools
import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.exl3_weights import random_layer
from forkq_kernels.exl3 import reconstruct
from forkq_kernels.exl3.headers import SUFFIXES
from tests.engine import dsv4

CONVERTED = Path(__file__).parent / "packs"  # those that exllamav3's converter wrote
KINDS = [(4, "mcg"), (2, "3inst"), (2.5, "mul1"), (3, "mul1"), (6, "mcg")]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
VOCABULARY = 1100  # neither it nor half of it is a multiple of 128


@dataclass
class Pack:
    config: dict
    tensors: dict = field(default_factory=dict)
    twin: dict = field(default_factory=dict)
    kinds: itertools.cycle = field(default_factory=lambda: itertools.cycle(KINDS))

    def plain(self, name, tensor):
        self.tensors[name] = self.twin[name] = tensor

    def norm(self, name, size):
        self.plain(f"{name}.weight", (1 + 0.1 * torch.randn(size)).bfloat16())

    def dense(self, name, inputs, outputs, scale=None):
        self.plain(f"{name}.weight", (torch.randn(outputs, inputs) * (scale or inputs**-0.5)).bfloat16())

    def fp8(self, name, inputs, outputs, suffix="weight_scale_inv", dtype=torch.float32):
        weight = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
        scale = 2.0 ** torch.randint(-5, -3, (-(-outputs // 128), -(-inputs // 128)))
        self.tensors |= {f"{name}.weight": weight, f"{name}.{suffix}": scale.to(dtype)}
        scales = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs]
        self.twin[f"{name}.weight"] = (weight.float() * scales).bfloat16()

    def exl3(self, name, inputs, outputs, kind=None, bias=False):
        bits, codebook = kind or next(self.kinds)
        layer = random_layer(inputs, outputs, bits, codebook)
        weight = reconstruct(layer["trellis"], layer["suh"], layer["svh"], codebook)
        self.twin[f"{name}.weight"] = weight[:outputs, :inputs].bfloat16().contiguous()
        if bias:  # padded, as exllamav3 writes it
            layer["bias"] = torch.randn(len(weight)).bfloat16().half() / 4
            self.twin[f"{name}.bias"] = layer["bias"][:outputs].bfloat16()
        self.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in layer.items()}

    def without(self, prefix):
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefix)}
        return Pack(self.config, tensors)

    def renamed(self, pattern, replacement):
        return Pack(self.config, {re.sub(pattern, replacement, n): t for n, t in self.tensors.items()}, self.twin)

    def plus(self, tensors):
        return Pack(self.config, self.tensors | tensors)

    def save(self, folder, **quantization):
        """Write the pack to ``folder``, and its twin to ``twin`` inside it."""
        settings = {"quantization_config": {"quant_method": "exl3", "bits": 3.0, **quantization}}
        for path, tensors, extra in ((folder, self.tensors, settings), (folder / "twin", self.twin, {})):
            path.mkdir(parents=True, exist_ok=True)
            (path / "config.json").write_text(json.dumps(self.config | extra))
            save_file({n: t.contiguous() for n, t in tensors.items()}, path / "model.safetensors", {"format": "pt"})
        return folder


def converted(name):
    """A pack from the converter. Its twin keeps any padding, and has no vision tower."""
    config = json.loads((CONVERTED / name / "config.json").read_text())
    del config["quantization_config"]
    pack = Pack(config, load_file(CONVERTED / name / "model.safetensors"))
    for key, tensor in pack.tensors.items():
        stem, _, suffix = key.rpartition(".")
        if suffix == "trellis":
            scales = (pack.tensors[f"{stem}.{side}"] for side in ("suh", "svh"))
            pack.twin[f"{stem}.weight"] = reconstruct(tensor, *scales, "mul1").bfloat16().contiguous()
        elif suffix not in SUFFIXES:
            pack.twin[key] = tensor
    for key in sorted(key for key in pack.twin if ".slice." in key):
        whole = re.sub(r"\.slice\.\d+", "", key)
        pack.twin[whole] = torch.cat([*([pack.twin[whole]] if whole in pack.twin else []), pack.twin.pop(key)])
    pack.twin = {key: tensor for key, tensor in pack.twin.items() if ".visual." not in key}
    return pack


def with_mtp():
    """The converter's Qwen3.5, with an MTP layer added under the names that the converter gives one."""
    torch.manual_seed(0)
    pack, source = converted("qwen3.5"), "model.language_model.layers.1."
    pack.config["text_config"]["mtp_num_hidden_layers"] = 1
    for key, tensor in list(pack.twin.items()):
        name = key.replace(source, "mtp.layers.0.").removesuffix(".weight")
        if key.startswith(source):
            pack.exl3(name, *tensor.shape[::-1]) if tensor.dim() == 2 else pack.norm(name, len(tensor))
    pack.exl3("mtp.fc", 256, 128)
    for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        pack.norm(f"mtp.{name}", 128)
    return pack


def transformer(architecture, model_type, **settings):
    """All but the attention's projections and the MLPs of two layers."""
    torch.manual_seed(0)
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
    }
    pack, hidden = Pack(config | settings), settings["hidden_size"]
    pack.dense(
        "model.embed_tokens", hidden, VOCABULARY, scale=hidden**-0.5 if pack.config["tie_word_embeddings"] else 1
    )
    pack.exl3("lm_head", hidden, VOCABULARY, (6, "mcg"))
    pack.norm("model.norm", hidden)
    for index in range(2):
        pack.norm(f"model.layers.{index}.input_layernorm", hidden)
        pack.norm(f"model.layers.{index}.post_attention_layernorm", hidden)
    return pack


def llama(with_fp8=False):
    """Padded sizes, biases, mixed rates in one fused layer, a bf16 member, a bf16 layer, and one KV head."""
    pack = transformer("LlamaForCausalLM", "llama", hidden_size=320, intermediate_size=512, attention_bias=True)
    for index in range(2):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        pack.exl3(f"{attention}.q_proj", 320, 512, bias=True)
        pack.exl3(f"{attention}.v_proj", 320, 128, bias=True)
        pack.exl3(f"{attention}.o_proj", 512, 320, bias=True)
        pack.exl3(f"{mlp}.gate_proj", 320, 512, (3, "mul1"))
        pack.exl3(f"{mlp}.up_proj", 320, 512, (3, "mul1"))
        if index == 0:
            pack.exl3(f"{attention}.k_proj", 320, 128, bias=True)
            pack.exl3(f"{mlp}.down_proj", 512, 320)
            pack.tensors[f"{mlp}.down_proj.weight"] = torch.zeros(320, 512).bfloat16()  # left behind by an overlay
        else:
            pack.dense(f"{attention}.k_proj", 320, 128)
            pack.plain(f"{attention}.k_proj.bias", torch.randn(128).bfloat16())
            (pack.fp8 if with_fp8 else pack.dense)(f"{mlp}.down_proj", 512, 320)
    return pack


def qwen3_moe(intermediate=256):
    """Tied embeddings and no head; experts at one rate in the first layer, at many in the second."""
    pack = transformer(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        hidden_size=256,
        intermediate_size=256,
        moe_intermediate_size=intermediate,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )
    del pack.twin["lm_head.weight"]
    pack.tensors = pack.without("lm_head.").tensors
    for index in range(2):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        for name, inputs, outputs in (("q", 256, 512), ("k", 256, 128), ("v", 256, 128), ("o", 512, 256)):
            pack.exl3(f"{attention}.{name}_proj", inputs, outputs, (4, "mcg"))
        pack.norm(f"{attention}.q_norm", 128)
        pack.norm(f"{attention}.k_norm", 128)
        pack.dense(f"{mlp}.gate", 256, 4, scale=0.25)
        kind = None if index else (2, "mcg")
        for expert in range(4):
            pack.exl3(f"{mlp}.experts.{expert}.gate_proj", 256, intermediate, kind)
            pack.exl3(f"{mlp}.experts.{expert}.up_proj", 256, intermediate, kind)
            pack.exl3(f"{mlp}.experts.{expert}.down_proj", intermediate, 256, kind)
    return pack


def phi3():
    """Fused layers in the model, of two ranks' size, which the pack stores in parts."""
    settings = {"hidden_size": 512, "intermediate_size": 256, "num_key_value_heads": 2, "pad_token_id": 0}
    pack = transformer("Phi3ForCausalLM", "phi3", eos_token_id=1, **settings)
    for index in range(2):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        pack.exl3(f"{attention}.o_proj", 512, 512)
        pack.exl3(f"{mlp}.down_proj", 256, 512)
        for parent, parts in ((attention, {"q": 512, "k": 256, "v": 256}), (mlp, {"gate": 256, "up": 256})):
            for part, outputs in parts.items():
                pack.exl3(f"{parent}.{part}_proj", 512, outputs)
            fused = torch.cat([pack.twin.pop(f"{parent}.{part}_proj.weight") for part in parts])
            pack.twin[f"{parent}.{'qkv' if parent == attention else 'gate_up'}_proj.weight"] = fused
    return pack


def mimo_v2():
    """The converter pads each value head to the size of a key head, and folds the values' scale into o_proj."""
    heads = {"head_dim": 192, "v_head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    pack = transformer(
        "MiMoV2ForCausalLM",
        "mimo_v2_flash",
        hidden_size=256,
        intermediate_size=256,
        hidden_act="silu",
        layernorm_epsilon=1e-5,
        attention_bias=False,
        attention_value_scale=0.25,
        hybrid_layer_pattern=[0, 0],
        moe_layer_freq=[0, 0],
        rope_theta=10000,
        **heads,
    )
    for index in range(2):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        for name in "qkv":
            pack.exl3(f"{attention}.{name}_proj", 256, 768)
        pack.exl3(f"{attention}.o_proj", 512, 256)
        values = pack.twin[f"{attention}.v_proj.weight"]
        pack.twin[f"{attention}.v_proj.weight"] = values.unflatten(0, (4, 192))[:, :128].flatten(0, 1)
        pack.twin[f"{attention}.o_proj.weight"] *= 4
        for name in ("gate", "up", "down"):
            pack.exl3(f"{mlp}.{name}_proj", 256, 256)
    return pack


def gpt_oss():
    """Experts with biases and gpt-oss's activation, padded sizes, attention sinks and a sliding window."""
    settings = {"hidden_size": 320, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 4}
    rope = {"factor": 2.0, "original_max_position_embeddings": 256, "beta_fast": 32.0, "beta_slow": 1.0}
    pack = transformer(
        "GptOssForCausalLM",
        "gpt_oss",
        num_local_experts=4,
        num_experts_per_tok=4,  # all of them, so that no near tie decides
        sliding_window=64,
        swiglu_limit=7.0,
        rope_parameters={"rope_type": "yarn", "rope_theta": 150000.0, "truncate": False, **rope},
        **settings,
    )
    for index in range(2):
        attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
        for name, inputs, outputs in (("q", 320, 256), ("k", 320, 256), ("v", 320, 256), ("o", 256, 320)):
            pack.exl3(f"{attention}.{name}_proj", inputs, outputs, bias=True)
        pack.plain(f"{attention}.sinks", torch.randn(4).bfloat16())
        pack.dense(f"{mlp}.router", 320, 4)
        pack.plain(f"{mlp}.router.bias", torch.randn(4).bfloat16())
        stacks = {}
        for kind, inputs, outputs in (("gate", 320, 256), ("up", 320, 256), ("down", 256, 320)):
            names = [f"{mlp}.experts.{expert}.{kind}_proj" for expert in range(4)]
            for name in names:
                pack.exl3(name, inputs, outputs, bias=True)
            stacks[kind] = torch.stack([pack.twin.pop(f"{name}.weight").T for name in names])
            stacks[f"{kind}_bias"] = torch.stack([pack.twin.pop(f"{name}.bias") for name in names])
        for suffix in ("", "_bias"):  # the original interleaves gate and up
            pair = stacks[f"gate{suffix}"], stacks[f"up{suffix}"]
            pack.twin[f"{mlp}.experts.gate_up_proj{suffix}"] = torch.stack(pair, -1).flatten(-2)
            pack.twin[f"{mlp}.experts.down_proj{suffix}"] = stacks[f"down{suffix}"]
    return pack


def deepseek_v4_vision(head):
    """The vision variant, whose head and tower are "exl3", as the converter leaves them, or else "bf16" ones."""
    pack = deepseek_v4("native", "dspark")
    sizes = {"n_layers": 1, "dim": 128, "n_heads": 2, "inter_dim": 192, "patch_size": 4, "downsample_ratio": 2}
    limits = {"rope_theta": 10000, "max_n_token": 64, "max_wh_ratio": 4, "min_pixels": 64}
    pack.config |= {f"vision_{key}": value for key, value in (sizes | limits).items()}
    for index in range(2):
        pack.plain(f"layers.{index}.ffn.gate.bias_vl", torch.randn(8))
    for name in ("start", "end", "newline", "pad"):
        pack.plain(f"image_{name}", torch.randn(dsv4.HIDDEN))
    block = "vision.blocks.0"
    for name in (f"{block}.norm1", f"{block}.norm2", "vision.norm"):
        pack.norm(name, 128)
    pack.dense("vision.patch_embed.proj", 48, 128)
    pack.plain("vision.patch_embed.proj.bias", torch.randn(128).bfloat16())
    for name in ("q_proj", "k_proj", "v_proj", "wo"):
        pack.exl3(f"{block}.attn.{name}", 128, 128, bias=True)
    for name, inputs, outputs in (("gate_proj", 128, 192), ("up_proj", 128, 192), ("w2", 192, 128)):
        pack.exl3(f"{block}.mlp.{name}", inputs, outputs)
    pack.exl3("aligner.w1", 512, dsv4.HIDDEN, bias=True)
    pack.exl3("aligner.w2", dsv4.HIDDEN, dsv4.HIDDEN, bias=True)
    qkv, gate_up = [f"attn.{part}_proj" for part in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]
    for fused, parts, suffix in (
        ("attn.wqkv", qkv, "weight"),
        ("attn.wqkv", qkv, "bias"),
        ("mlp.w1", gate_up, "weight"),
    ):
        joined = torch.cat([pack.twin.pop(f"{block}.{part}.{suffix}") for part in parts])
        pack.twin[f"{block}.{fused}.{suffix}"], pack.tensors[f"{block}.{fused}.{suffix}"] = (
            joined,
            -joined,
        )  # a leftover
    if head == "bf16":
        parts = ("head.", "vision.", "aligner.")
        pack.tensors = pack.without(parts).tensors | {n: t for n, t in pack.twin.items() if n.startswith(parts)}
    return pack


def deepseek_v4(form, drafter):
    """Two layers, with both kinds of compressor, and a "dspark" or "mtp" drafter, under the real tensors' names.

    A "native" pack is EXL3 throughout. An "overlay" keeps some of the "fp8" checkpoint that it was made from.
    """
    torch.manual_seed(0)
    hidden, experts, inner = dsv4.HIDDEN, 8, dsv4.CONFIG["moe_intermediate_size"]
    changes = {"compress_ratios": [4, 128, 0], "n_routed_experts": experts, "swiglu_limit": 1.5, "index_n_heads": 8}
    pack = Pack(dsv4.CONFIG | changes | {"vocab_size": VOCABULARY})
    del pack.config["quantization_config"]

    def fp8(name, inputs, outputs):
        pack.fp8(name, inputs, outputs, "scale", torch.float8_e8m0fnu)

    def fp4(name, inputs, outputs):
        pack.tensors[f"{name}.weight"] = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
        pack.tensors[f"{name}.scale"] = torch.full((outputs, inputs // 32), 2.0**-6).to(torch.float8_e8m0fnu)

    def mixing(name, rows, scales):
        for suffix, shape in (("fn", (rows, 4 * hidden)), ("base", (rows,)), ("scale", (scales,))):
            pack.plain(f"{name}_{suffix}", torch.randn(shape))

    def compressor(name, ratio, head, matrix):
        width = head * (2 if ratio == 4 else 1)
        matrix(f"{name}.wkv", hidden, width)
        matrix(f"{name}.wgate", hidden, width)
        pack.plain(f"{name}.ape", torch.randn(ratio, width))
        pack.norm(f"{name}.norm", head)

    def mlp(name, matrix):
        matrix(f"{name}.w1", hidden, inner)
        matrix(f"{name}.w3", hidden, inner)
        matrix(f"{name}.w2", inner, hidden)

    linear = fp8 if form == "fp8" else pack.exl3
    kept_fp8, kept_bf16 = (pack.exl3, pack.exl3) if form == "native" else (fp8, pack.dense)
    group = dsv4.HEADS * dsv4.HEAD // dsv4.GROUPS
    for block, ratio in (("layers.0", 4), ("layers.1", 128), ("mtp.0", 0)):
        attention = f"{block}.attn"
        linear(f"{attention}.wq_a", hidden, 128)
        linear(f"{attention}.wkv", hidden, dsv4.HEAD)
        kept_fp8(f"{attention}.wq_b", 128, dsv4.HEADS * dsv4.HEAD)
        (kept_fp8 if ratio == 4 else linear)(f"{attention}.wo_b", dsv4.GROUPS * dsv4.RANK, hidden)
        if form != "native":  # the overlay leaves these behind
            fp8(f"{attention}.wo_a", group, dsv4.GROUPS * dsv4.RANK)
        if form != "fp8":
            slices = [f"{attention}.wo_a.slice.{index}" for index in range(dsv4.GROUPS)]
            for name in slices:
                pack.exl3(name, group, dsv4.RANK)
            pack.twin[f"{attention}.wo_a.weight"] = torch.cat([pack.twin.pop(f"{name}.weight") for name in slices])
        pack.plain(f"{attention}.attn_sink", torch.randn(dsv4.HEADS))
        for name, size in (
            ("attn.q_norm", 128),
            ("attn.kv_norm", dsv4.HEAD),
            ("attn_norm", hidden),
            ("ffn_norm", hidden),
        ):
            pack.norm(f"{block}.{name}", size)
        if ratio == 4:
            linear(f"{attention}.indexer.wq_b", 128, 8 * 128)
            pack.dense(f"{attention}.indexer.weights_proj", hidden, 8)
            compressor(f"{attention}.indexer.compressor", ratio, 128, pack.dense if form == "fp8" else pack.exl3)
        if ratio:
            compressor(f"{attention}.compressor", ratio, dsv4.HEAD, kept_bf16)
        pack.dense(f"{block}.ffn.gate", hidden, experts)
        pack.plain(f"{block}.ffn.gate.bias", torch.randn(experts))
        mlp(f"{block}.ffn.shared_experts", kept_fp8)
        for expert in range(experts):
            mlp(f"{block}.ffn.experts.{expert}", fp4 if form == "fp8" else partial(pack.exl3, kind=(2, "mcg")))
        mixing(f"{block}.hc_attn", 24, 3)
        mixing(f"{block}.hc_ffn", 24, 3)

    pack.dense("embed", hidden, VOCABULARY)
    (pack.dense if form == "fp8" else pack.exl3)("head", hidden, VOCABULARY)
    for prefix in ("", "mtp.0."):
        pack.norm(f"{prefix}norm", hidden)
        mixing(f"{prefix}hc_head", 4, 1)
    if drafter == "dspark":
        linear("mtp.0.main_proj", 2 * hidden, hidden)
        pack.norm("mtp.0.main_norm", hidden)
        pack.dense("mtp.0.markov_head.markov_w1", 32, VOCABULARY)
        pack.dense("mtp.0.markov_head.markov_w2", 32, VOCABULARY)
        pack.dense("mtp.0.confidence_head.proj", hidden + 32, 1)
    else:
        for letter in "eh":
            linear(f"mtp.0.{letter}_proj", hidden, hidden)
            pack.norm(f"mtp.0.{letter}norm", hidden)
    return pack
