"""SGLANG_DSPARK_SPLIT_MAIN_PROJ: the DeepSeek-V4 draft's main_proj, split over TP.

Every rank projects the same rows, so each keeps 1/TP of the output columns and the
results are gathered. Whichever kernel a rank uses, it makes the same one gather.
"""

import logging
import os
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.environ import envs
from sglang.srt.layers.linear import ColumnParallelLinear
from sglang.srt.layers.quantization.base_config import LinearMethodBase, QuantizationConfig
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.runtime_context import get_parallel
from torch import nn

from ... import block_fp8
from ...block_fp8.split_layer import process_unless_it_repacks, why_no_kernel, why_no_split

logger = logging.getLogger(__name__)


def refusal(reason: str) -> ValueError:
    return ValueError(f"SGLANG_DSPARK_SPLIT_MAIN_PROJ=1 cannot be used {reason}. Unset it, or change that setting.")


def _refuse_hangs(attn_dp_size: int, attn_cp_size: int) -> None:
    if attn_dp_size > 1 or attn_cp_size > 1:
        raise refusal(
            "with attention DP or context parallelism: ranks would bring different rows to the gather, which would hang"
        )
    defers = os.getenv("SGLANG_DSPARK_DEFER_CONTEXT_KV", "0")
    if defers.lower() in ("1", "true", "yes", "y", "on"):
        raise refusal(
            "with SGLANG_DSPARK_DEFER_CONTEXT_KV: a gather on a side stream could "
            "hang against the draft's own collectives"
        )


def check_server_args(cfg: Any) -> None:
    """Refuse what the arguments already show, before any weight is loaded."""
    if cfg.speculative_algorithm != "DSPARK":
        raise refusal("without --speculative-algorithm DSPARK")
    if cfg.enable_nvidia_megakernel:
        raise refusal("with --enable-nvidia-megakernel, which defers main_proj")
    _refuse_hangs(cfg.attn_dp_size, cfg.attn_cp_size)


def check_draft(draft_model: nn.Module) -> None:
    if not any(isinstance(module, SplitMainProj) for module in draft_model.modules()):
        raise refusal(f"with {type(draft_model).__name__}, not a DeepSeek-V4 draft")


class ThinFp8Method(LinearMethodBase):
    """Block FP8: the Triton kernel for a few rows, the stock method for more."""

    def __init__(self, stock: Fp8LinearMethod, max_rows: int) -> None:
        self.stock = stock
        self.block = tuple(stock.quant_config.weight_block_size)
        self.max_rows = max_rows
        self.stock_repacks = False

    def process_weights_after_loading(self, layer: ColumnParallelLinear) -> None:
        if not (self.stock_repacks or process_unless_it_repacks(layer, self.stock.process_weights_after_loading)):
            self.stock_repacks = True
            logger.info("The FP8 back end repacks main_proj; Triton serves all its batches.")

    def apply(self, layer: ColumnParallelLinear, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.flatten(0, -2)
        if len(rows) > self.max_rows and not self.stock_repacks:
            return self.stock.apply(layer, x, bias)
        out = block_fp8.matmul(rows, layer.weight, layer.weight_scale_inv, self.block)
        return out.unflatten(0, x.shape[:-1])


class SplitMainProj(ColumnParallelLinear):
    quant_method: LinearMethodBase

    def __init__(
        self, input_size: int, output_size: int, bias: bool, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        assert not bias
        parallel = get_parallel()
        _refuse_hangs(parallel.attn_dp_size, parallel.attn_cp_size)
        max_rows = envs.SGLANG_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS.get()
        if max_rows < 0:
            raise refusal(f"with SGLANG_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS={max_rows}")
        if reason := why_no_split(output_size, parallel.tp_size, quant_config):
            raise refusal(f"with --tp-size {parallel.tp_size}: {reason}")
        super().__init__(
            input_size, output_size, bias=False, gather_output=True, quant_config=quant_config, prefix=prefix
        )
        if reason := self._why_no_kernel():
            logger.info("main_proj is split, and keeps its stock kernel: %s.", reason)
            return
        self.quant_method = ThinFp8Method(self.quant_method, max_rows)
        block_fp8.check_weight(self.weight, self.weight_scale_inv, self.quant_method.block)
        logger.info("main_proj is split; Triton serves up to %d rows.", max_rows)

    def _why_no_kernel(self) -> str | None:
        method = self.quant_method
        if not (isinstance(method, Fp8LinearMethod) and method.block_quant and method.is_checkpoint_fp8_serialized):
            return "the checkpoint does not hold it as FP8 with block scales"
        return why_no_kernel(self.params_dtype, self.weight.device, is_batch_invariant_mode_enabled())
