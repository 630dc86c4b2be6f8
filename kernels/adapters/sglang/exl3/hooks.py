"""What SGLang calls for every model. It changes nothing, and imports nothing more, unless the checkpoint is EXL3."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from .config import Exl3Config

BUILDING: "ContextVar[Exl3Config | None]" = ContextVar("exl3_model_being_built", default=None)


def loading_exl3(initialize: "Callable[..., Module]") -> "Callable[..., Module]":
    """Wraps `_initialize_model`."""

    @wraps(initialize)
    def wrapper(model_config: Any, load_config: Any, quant_config: Any = None) -> "Module":
        construct = partial(initialize, model_config, load_config, quant_config)
        if model_config.quantization != "exl3":
            return construct()
        from .loading import build

        return build(construct, model_config, load_config, quant_config)

    return wrapper


def refusing_undeclared_exl3(read: "Callable[..., Iterator[tuple[str, Tensor]]]") -> Any:
    """Wraps `_get_weights_iterator`. SGLang's models skip unknown tensors, and would serve unfilled layers."""

    @wraps(read)
    def wrapper(loader: Any, source: Any, **options: Any) -> "Iterator[tuple[str, Tensor]]":
        weights = read(loader, source, **options)
        if source.model_config is None or source.model_config.quantization == "exl3":
            return weights
        return _without_trellises(weights)

    return wrapper


def _without_trellises(weights: "Iterator[tuple[str, Tensor]]") -> "Iterator[tuple[str, Tensor]]":
    for name, tensor in weights:
        if name.endswith(".trellis"):
            from ....exl3.format import Exl3Error

            raise Exl3Error(
                f"The checkpoint has {name}, but the model was not built for EXL3. Restore the quantization_config in "
                "the pack's config.json, or start the server with --quantization exl3."
            )
        yield name, tensor


def config_for_exl3_head() -> "Exl3Config | None":
    """The quantization config for a head that its model builds without one."""
    config = BUILDING.get()
    return config if config and config.pack and "lm_head" in config.pack.layers else None
