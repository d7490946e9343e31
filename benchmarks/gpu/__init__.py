"""GPU benchmarks against PEFT, TRL and transformers, with random weights."""
