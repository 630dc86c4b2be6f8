"""VLLM_DSPARK_SPLIT_MAIN_PROJ: the DeepSeek-V4 drafter's main_proj, split over TP.

The ranks of a TP group project the same rows, also under data, sequence and context parallelism. So each keeps 1/TP of
the output columns and the results are gathered. Whichever kernel a rank uses, it makes the same one gather.
"""

from typing import Any, NoReturn

import torch
import vllm.envs as envs
from torch import nn
from vllm.config import SpeculativeConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearMethodBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ... import block_fp8
from ...block_fp8.split_layer import process_unless_it_repacks, why_no_kernel, why_no_split
from .fp8_layers import block_fp8_operands, why_not_block_fp8

logger = init_logger(__name__)


def refusal(reason: str) -> ValueError:
    return ValueError(f"VLLM_DSPARK_SPLIT_MAIN_PROJ=1 cannot be used {reason}. Unset it, or change that setting.")


def check_arguments(speculative_config: SpeculativeConfig | None) -> None:
    """Refuse what the arguments already show, before any weight is loaded."""
    if speculative_config is None or speculative_config.method != "dspark":
        raise refusal('without the method "dspark" in --speculative-config')
    if (max_rows := envs.VLLM_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS) < 0:
        raise refusal(f"with VLLM_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS={max_rows}")


def check_draft(draft_model: nn.Module) -> None:
    if not any(isinstance(module, SplitMainProj) for module in draft_model.modules()):
        raise refusal(f"with {type(draft_model).__name__}, not a DeepSeek-V4 draft for NVIDIA GPUs")


class ThinFp8Method(LinearMethodBase):
    """Block FP8: the Triton kernel for a few rows, the stock method for more."""

    def __init__(self, stock: LinearMethodBase, max_rows: int) -> None:
        self.stock: LinearMethodBase | None = stock
        self.max_rows = max_rows

    def create_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("the stock method creates the weights of main_proj")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.stock and not process_unless_it_repacks(layer, self.stock.process_weights_after_loading):
            self.stock = None  # which frees any packed copy that its kernel holds
            logger.info("The FP8 back end repacks main_proj; Triton serves all its batches.")

    def apply(self, layer: ColumnParallelLinear, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.stock and len(x) > self.max_rows:
            return self.stock.apply(layer, x, bias)
        return block_fp8.matmul(x, *block_fp8_operands(layer))


class SplitMainProj(ColumnParallelLinear):
    quant_method: LinearMethodBase

    def __init__(
        self, input_size: int, output_size: int, bias: bool, quant_config: QuantizationConfig | None, **options: Any
    ) -> None:
        assert not bias
        ranks = get_tensor_model_parallel_world_size()
        if reason := why_no_split(output_size, ranks, quant_config):
            raise refusal(f"with --tensor-parallel-size {ranks}: {reason}")
        super().__init__(input_size, output_size, bias=False, gather_output=True, quant_config=quant_config, **options)
        if reason := self._why_no_kernel():
            logger.info("main_proj is split, and keeps its stock kernel: %s.", reason)
            return
        self.quant_method = ThinFp8Method(self.quant_method, envs.VLLM_DSPARK_SPLIT_MAIN_PROJ_MAX_ROWS)
        logger.info("main_proj is split; Triton serves up to %d rows.", self.quant_method.max_rows)

    def _why_no_kernel(self) -> str | None:
        if getattr(self.quant_method, "uses_meta_device", False):
            return "it is quantized as it loads"
        return why_not_block_fp8(self) or why_no_kernel(
            self.params_dtype, self.weight.device, envs.VLLM_BATCH_INVARIANT
        )
