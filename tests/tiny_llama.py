"""`python tiny_llama.py FOLDER CORPUS`: a real Llama with random weights, and its tokenizer."""

import sys

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

folder, corpus = sys.argv[1:]
words = Tokenizer(models.WordLevel(unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
words.train([corpus], trainers.WordLevelTrainer(special_tokens=["<pad>", "<unk>"]))
PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
config = LlamaConfig(vocab_size=words.get_vocab_size(), num_attention_heads=2, **sizes)
LlamaForCausalLM(config).save_pretrained(folder)
