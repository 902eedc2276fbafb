"""Tiny random Llamas in Hugging Face's format, and the logits that transformers gives."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_TEMPLATE = (
    "{% for message in messages %}{{ '<start>' + message['role'] + '\n' + message['content'] + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)
_TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 258,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.15,
    "bos_token_id": 256,
    "eos_token_id": 257,
}


def save_tiny_model(folder, dtype=torch.bfloat16, shard="1GB", **changes):
    """Its tokens are the bytes, `<start>` and `<end>`."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**_TINY | changes))
    for gain in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        torch.nn.init.uniform_(gain, 0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<start>", "<end>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<start>", eos_token="<end>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder


@torch.inference_mode()
def reference_logits(folder, tokens, dtype=torch.float32):
    """The logits after each of the tokens."""
    model = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    return model(torch.tensor([tokens])).logits[0].float().numpy()
