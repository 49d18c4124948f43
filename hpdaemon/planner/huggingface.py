"""The key names of a Hugging Face `config.json`, and what its `model_type` implies."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from .fields import Report, shown

NAMES = {
    "num_hidden_layers": "n_layers",
    "n_layer": "n_layers",
    "hidden_size": "dim",
    "n_embd": "dim",
    "num_attention_heads": "n_heads",
    "n_head": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "inter_dim",
    "n_inner": "inter_dim",
    "n_positions": "max_position_embeddings",
    "tie_word_embeddings": "enable_weight_tying",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "moe_intermediate_size": "moe_inter_dim",
}

_GPT = {"mlp": "gelu", "norm": "layernorm", "bias": "all"}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "phi3": {},
    "granite": {},
    "gemma": {"enable_weight_tying": True, "head_dim": 256},
    "qwen2": {"bias": "qkv"},
    "qwen3": {"qk_norm": True, "head_dim": 128},
    "qwen3_moe": {"qk_norm": True},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "gpt2": {**_GPT, "position": "learned", "enable_weight_tying": True},
    "gpt_neox": _GPT,
}
_IDENTIFYING_KEYS = ("model_type", "architectures", "transformers_version")
_UNMODELLED = {"decoder_sparse_step": 1, "moe_layer_freq": 1, "mlp_only_layers": []}


def is_huggingface(spec: Mapping[Any, Any]) -> bool:
    return any(mark in spec for mark in _IDENTIFYING_KEYS)


def translate(spec: Mapping[Any, Any], known: Collection[str], report: Report) -> dict[Any, Any]:
    """`spec` with its family's defaults, and without the dozens of keys that do not affect cost."""
    if isinstance(inner := spec.get("text_config"), Mapping):
        report.warn("model_spec.text_config", "only the language model is planned for.")
        spec = {**spec, **inner}
    family = spec.get("model_type")
    if isinstance(family, str) and family in _FAMILIES:
        implied = dict(_FAMILIES[family])
    else:
        # Before version 5, transformers leaves `tie_word_embeddings` out of a file only where it is true.
        version = spec.get("transformers_version")
        implied = {"enable_weight_tying": isinstance(version, str) and version.startswith("4.")}
        report.warn(
            "model_spec.model_type",
            f"{shown(spec.get('model_type'))} is read as if built like Llama. "
            "Check the parameter count, and set mlp, norm, bias and position where they differ.",
        )
    if spec.get("attention_bias") is True and "bias" not in implied:
        implied["bias"] = "all" if spec.get("mlp_bias") else "attention"
    shared, routed = spec.get("shared_expert_intermediate_size"), spec.get("moe_intermediate_size")
    if isinstance(shared, int) and isinstance(routed, int) and routed > 0:
        implied["num_shared_experts"] = shared // routed
    for key, plain in _UNMODELLED.items():
        if spec.get(key, plain) not in (plain, None):
            report.warn(
                f"model_spec.{key}", "is not modelled: set n_dense_layers to the layers without experts."
            )

    kept = {}
    for key, value in spec.items():
        if key in known:
            if value is not None:
                kept[key] = value
                implied.pop(NAMES.get(key, key), None)
        elif close := difflib.get_close_matches(str(key)[:80], known, n=1, cutoff=0.9):
            report.warn(f"model_spec.{key}", f"changes nothing. Did you mean {close[0]}?")
    return implied | kept
