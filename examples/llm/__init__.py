"""A Llama-style language model, served from llama.dragon."""
