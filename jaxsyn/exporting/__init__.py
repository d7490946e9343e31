"""Export of a checkpoint to a directory that transformers, PEFT, llama.cpp and vLLM can load."""
