"""SGLANG_INT8_LM_HEAD, and the server settings that it cannot serve. It imports none of SGLang's layers."""

from typing import Any

from sglang.srt.environ import envs

from ... import int8_head

OFF = "0"


def mode() -> str:
    value = envs.SGLANG_INT8_LM_HEAD.get() or OFF
    if value not in (OFF, *int8_head.MODES):
        raise ValueError(f"SGLANG_INT8_LM_HEAD must be one of {', '.join((OFF, *int8_head.MODES))}, not {value!r}.")
    return value


def refusal(problem: str) -> ValueError:
    return ValueError(
        f"SGLANG_INT8_LM_HEAD={mode()} cannot be honoured: {problem}. Change that, or unset the variable."
    )


def check_server_args(args: Any) -> None:
    """Runs on the resolved arguments, before any worker starts."""
    if mode() == OFF:
        return
    conflicts = {
        "it needs an NVIDIA GPU or a CPU": args.device not in ("cuda", "cpu"),
        "--is-embedding serves no lm_head": args.is_embedding,
        "--enable-nvidia-megakernel may compute the logits itself": args.enable_nvidia_megakernel,
        "--elastic-ep-backend would not send the int8 head to new workers": args.elastic_ep_backend,
        "--rl-on-policy-target promises the trainer's own logits": args.rl_on_policy_target,
        "--startup-weight-load-mode overlap loads the head too late": args.startup_weight_load_mode == "overlap",
        "--load-format flash_rl would not requantize the head after an update": args.load_format == "flash_rl",
        "--enable-deterministic-inference is set, and this mode depends on the batch size": (
            args.enable_deterministic_inference and int8_head.keeps_weight(mode())
        ),
    }
    if problems := [problem for problem, found in conflicts.items() if found]:
        raise refusal("; ".join(problems))


def ray_runtime_env() -> dict[str, Any] | None:
    """Ray's actors do not inherit the driver's environment."""
    return None if mode() == OFF else {"env_vars": {"SGLANG_INT8_LM_HEAD": mode()}}
