"""Folders of tiny language models with random weights, of any type that transformers has."""

import contextlib
import copy
from functools import cache
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

TEXT = topics["specialnames"][:6000]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# No other dimension has either of these sizes, so a head or a router is known by its shape.
VOCABULARY, EXPERTS = 300, 6
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    24: "max_position_embeddings n_positions context_length max_seq_len max_target_positions",
    48: """mlp_dim feed_forward_size intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim
        encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size
        shared_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size""",
    32: """hidden_size_global hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim lru_width out_hidden_size input_embedding_size output_embedding_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        expert_ffn_hidden_size q_lora_rank kv_lora_rank num_position_embeddings router_hidden_size
        image_size sliding_window attention_window_size""",
    8: """head_dim global_head_dim kv_channels d_head v_head_dim qk_rope_head_dim qk_nope_head_dim
        state_size mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input laurel_rank adapter_rank d_rel rel_extent linear_head_dim mamba_head_dim
        mamba_num_heads zero_expert_num chunk_size mamba_chunk_size index_head_dim index_topk
        swa_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads kv_n_heads linear_num_key_heads linear_num_value_heads rotary_dim patch_size
        linear_num_heads index_n_heads mamba_dt_rank time_step_rank swa_num_attention_heads
        swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups bos_token_id first_k_dense_replace depth",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_ENDINGS = {
    "dim_ff": 48,
    "dim_head": 8,
    "intermediate_size": 48,
    "ffn_hidden_size": 48,
    "vocab_size": VOCABULARY,
    "_rank": 16,
    "head_dim": 8,
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 8, "compress_ratio": 2}
_SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# What a type needs beside the sizes above, to be valid or to have each kind of its layers.
_SPECIAL = {
    "bailing_hybrid": _HYBRID | dict.fromkeys(["expert_swiglu_limit_list", "share_expert_swiglu_limit_list"]),
    "kimi_linear": _HYBRID | {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": 2},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False, "attention_head_size": 8},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "phi4_multimodal_audio": dict.fromkeys(
        ["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 32
    )
    | {"num_blocks": 1},
    "blt": {"encoder_hash_byte_group_vocab": 50, "num_hidden_layers": 2},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": EXPERTS, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "rwkv": {"num_hidden_layers": 4, "rescale_every": 2},
    "xlm": {"causal": True},
    "zamba": {
        "num_hidden_layers": 5,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_head_dim": 16,
    },
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "use_shared_attention_adapter": True,
        "attention_head_dim": 16,
    },
}
_MOST_PARAMETERS, _WIDEST = 3_000_000, 2048


@cache
def _trained_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def tiny_tokenizer(template=TEMPLATE):
    """Return a tokenizer that puts BOS first. It has fewer tokens than the models, as real ones do."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_trained_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template,
    )


def _settings(config, depth, fill_in):
    """Return small sizes for a config and for those inside it. With `fill_in`, also where it has none."""
    settings = {}
    # A setting for each layer keeps the first layer of each kind, so that a hybrid has all its kinds.
    count = getattr(config, "num_hidden_layers", None)
    lists = {name: v for name, v in vars(config).items() if isinstance(v, list) and len(v) == count > 4}
    kinds = list(zip(*lists.values()))
    layers = sorted({*map(kinds.index, kinds)})[:4]
    if layers and depth == 2:
        depth = len(layers := (layers * 2)[: max(2, len(layers))])
        settings = {name: [values[n] for n in layers] for name, values in lists.items()}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            settings[name] = kind | _settings(value, depth, fill_in)
        elif name in _DEPTHS:
            settings[name] = depth
        elif name in _SMALL and (value or (fill_in and value is None)):
            settings[name] = _SMALL[name]
        elif isinstance(value, int) and value > 64 and (sizes := [n for n in _ENDINGS if name.endswith(n)]):
            settings[name] = _ENDINGS[sizes[0]]
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings | copy.deepcopy(_SPECIAL.get(config.model_type, {}))


def tiny_model(kind, model_class=None, **changes):
    """Return a bfloat16 model of this type that runs, or raise what the first attempt to build one raised."""
    config_class = transformers.CONFIG_MAPPING[kind]
    build = model_class._from_config if model_class else transformers.AutoModelForCausalLM.from_config
    errors = []
    for depth, fill_in in ((2, True), (4, True), (2, False), (4, False)):
        try:
            config = config_class(**_settings(config_class(), depth, fill_in) | changes)
            with torch.device("meta"):
                shapes = {name: p.shape for name, p in build(copy.deepcopy(config)).named_parameters()}
            largest = max(shapes, key=lambda name: max(shapes[name], default=0))
            if (
                sum(map(torch.Size.numel, shapes.values())) > _MOST_PARAMETERS
                or max(shapes[largest]) > _WIDEST
            ):
                raise ValueError(f"it is still large: {largest} has the shape {list(shapes[largest])}")
            torch.manual_seed(0)
            model = build(config, dtype=torch.bfloat16).eval()
            trial, ids = copy.deepcopy(model), torch.arange(3, 19)[None]
            assert trial(input_ids=ids).logits.isfinite().all()
            trial.generate(ids, max_new_tokens=2, do_sample=False)
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def save_folder(model, folder, template=TEMPLATE):
    with contextlib.suppress(AttributeError):
        model.generation_config = transformers.GenerationConfig(eos_token_id=2)
    model.save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder
