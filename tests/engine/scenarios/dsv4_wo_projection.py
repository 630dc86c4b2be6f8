"""DeepSeek-V4's output projection in vLLM's own models, loaded from a checkpoint's tensors."""

from unittest import mock

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.models.deepseek_v4.nvidia.ops import o_proj

from . import dsv4_support as support
from .dsv4_support import ATTENTION, DEVICE, build, engine_config, load
from .running import each, replayed  # noqa: F401  (each is a scenario)
from .vllm_support import tensor_parallel


def attention_layers(config, tensors, drafter=False, **options):
    """By their names in the checkpoint."""
    config.compilation_config.static_forward_context.clear()
    network = build(config, drafter, **options)
    prefix = "mtp" if drafter else "layers"
    load(network, {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)})
    return {f"{prefix}.{index}.attn": layer.attn for index, layer in enumerate(network.model.layers)}


def local_heads(attention, o, rank):
    """This rank's heads, where attention leaves them: at the start of a padded buffer."""
    heads = attention.n_local_heads
    buffer = torch.full((len(o), 64, o.shape[2]), torch.nan, dtype=o.dtype, device=DEVICE)
    buffer[:, :heads] = o[:, rank * heads : (rank + 1) * heads]
    return buffer[:, :heads]


def project(attention, o, positions, rank):
    return attention._o_proj(local_heads(attention, o, rank), positions.to(DEVICE)).cpu()


def project_in_graph(attention, o, positions, rank):
    """A graph cannot hold gloo's all-reduce, so that follows the replay."""
    with mock.patch.object(attention.wo_b, "reduce_results", False):
        share = replayed(attention._o_proj, local_heads(attention, o, rank), positions.cuda())
    return tensor_model_parallel_all_reduce(share.cuda()).cpu()


def weight_bytes(attention):
    tensors = [*attention.wo_a.state_dict().values(), *attention.wo_b.state_dict().values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def no_deep_gemm(*_, **__):
    raise AssertionError("DeepGEMM was called")


def triton_backend(group, folder, tensors, o, positions, batches, classes):
    """On a CPU the interpreter runs the kernels once, on two ranks, which takes seconds; else their references run."""
    from vllm.forkq_kernels import block_fp8, inverse_rope

    o_proj.fp8_einsum = no_deep_gemm
    config, rank, results = engine_config(folder, drafter=True), group["rank"], {}
    with tensor_parallel(**group, config=config):
        for kind in classes:
            layers = attention_layers(config, tensors, attention=kind)
            for name, attention in (layers | attention_layers(config, tensors, True, attention=kind)).items():
                assert type(attention) is ATTENTION[kind]
                outputs = []
                if DEVICE.type == "cuda":
                    outputs.append(project_in_graph(attention, o[:6], positions[:6], rank))
                else:
                    block_fp8.INTERPRETED = inverse_rope.INTERPRETED = group["world_size"] == 2 and not results
                    outputs.append(project(attention, o[:6], positions[:6], rank))
                    block_fp8.INTERPRETED = inverse_rope.INTERPRETED = False
                outputs += [project(attention, o[:tokens], positions[:tokens], rank) for tokens in batches]
                attention.wo_b.reduce_results = False  # as sequence parallelism sets it
                results[kind, name] = {
                    "outputs": outputs,
                    "unreduced": project(attention, o[:2], positions[:2], rank),
                    "cos_sin": attention.rotary_emb.cos_sin_cache.cpu(),
                    "weight_bytes": weight_bytes(attention),
                }
    return results


def switched_off(group, folder, tensors, o, positions):
    """What the stock path hands to DeepGEMM, which needs a GPU, and what it makes of a stand-in's answer."""
    calls = []

    def rotate(o, positions, cos_sin_cache, n_groups, **options):
        calls.append((o.tolist(), positions.tolist(), cos_sin_cache[positions].tolist(), options))
        return o.reshape(len(o), n_groups, -1), None

    def einsum(equation, inputs, weights, out, recipe):
        calls.append((equation, recipe, weights[1].float().tolist()))
        out.copy_(torch.einsum(equation, inputs[0].float(), weights[0].float().view(*out.shape[1:], -1)))

    o_proj.fused_inv_rope_fp8_quant, o_proj.fp8_einsum = rotate, einsum
    config, results = engine_config(folder), {}
    with tensor_parallel(**group, config=config):
        for kind in ATTENTION:
            attention = attention_layers(config, tensors, attention=kind)["layers.1.attn"]
            methods = [type(layer.quant_method).__name__ for layer in (attention.wo_a, attention.wo_b)]
            results[kind] = methods, project(attention, o, positions, group["rank"]).tolist()
    return results, calls


def refusal(group, folder, arguments=None, **options):
    """The error at start-up, or None."""
    try:
        config = engine_config(folder, **arguments or {})
        with tensor_parallel(**group, config=config):
            build(config, **options)
    except ValueError as error:
        return str(error)


def other_platform(group, folder):
    class Other(support.model.DeepseekV4Attention):
        forward_mqa = _o_proj = None
        get_padded_num_q_heads = staticmethod(int)

    with mock.patch.dict(ATTENTION, flashmla=Other):
        return refusal(group, folder)


def registration(group):
    import vllm.envs as envs

    return envs.compile_factors().get("VLLM_DSV4_WO_BACKEND")


def fused_rope_quant(group, folder):
    """Whether FlashInfer's attention would hand over its output already rotated and quantized."""
    config = engine_config(folder)
    with tensor_parallel(**group, config=config):
        return build(config, attention="flashinfer", capability=(10, 0)).model.layers[0].attn._fuse_rope_quant


def lora(group, folder, tensors, o, positions, adapters):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.punica_wrapper import get_punica_wrapper
    from vllm.lora.utils import from_layer

    config = engine_config(folder, enable_lora=True, max_lora_rank=8)
    with tensor_parallel(**group, config=config):
        attention = attention_layers(config, tensors)["layers.1.attn"]
        punica = get_punica_wrapper(512, max_batches=4, device=DEVICE, lora_config=config.lora_config)
        punica.update_metadata(LoRAMapping([1] * len(o), [1], is_prefill=True), [1], 1, 256)
        for name, (down, up) in adapters.items():
            layer = from_layer(getattr(attention, name), 1, config.lora_config, [], config.model_config.hf_config)
            layer.set_mapping(punica)
            layer.set_lora(0, down, up)
            setattr(attention, name, layer)
        return project(attention, o, positions, group["rank"]), attention.rotary_emb.cos_sin_cache


def on_gpu(rank, world_size, init_method, variants):
    """One process for all the variants, since forks cannot share CUDA."""
    group = {"rank": rank, "world_size": world_size, "init_method": init_method}
    with (
        tensor_parallel(**group, config=engine_config(next(iter(variants.values()))["folder"])),
        mock.patch(f"{__name__}.tensor_parallel", lambda config, **_: support.set_current_vllm_config(config)),
    ):
        return {label: triton_backend(group, **arguments) for label, arguments in variants.items()}
