"""The llama.cpp runner: a 16-bit GGUF through llama-cpp-python, which pip compiles for the local processor."""

import os

import llama_cpp
import numpy as np

from tests.helpers.llama_cpp import convert_to_gguf


class GenerationRunner:
    """Greedy decoding of `batch_size` prompts at a time. A finished sequence is removed from its batch."""

    def __init__(self, job, trial_inputs, batch_size):
        self._trial_inputs = trial_inputs
        self._batch_size = batch_size
        self._max_new_tokens = job.max_new_tokens
        gguf_path = convert_to_gguf(job.download_model(), job.output_directory / "model.gguf")
        self._llama = llama_cpp.Llama(str(gguf_path), n_ctx=32, verbose=False)
        max_length = max(map(len, trial_inputs["prompts"])) + job.max_new_tokens
        context_params = llama_cpp.llama_context_default_params()
        context_params.n_ctx = batch_size * max_length
        context_params.n_batch = max_length
        context_params.n_seq_max = batch_size
        context_params.n_threads = context_params.n_threads_batch = os.cpu_count()
        self._llama_context = llama_cpp.llama_init_from_model(self._llama.model, context_params)
        self._llama_batch = llama_cpp.llama_batch_init(max_length, 0, 1)

    def run_trial(self):
        prompts = self._trial_inputs["prompts"]
        for start_index in range(0, len(prompts), self._batch_size):
            self._generate_batch(prompts[start_index : start_index + self._batch_size])

    def _generate_batch(self, prompts):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._llama_context), False)
        completions = [self._decode_step({sequence_id: (0, prompt)}) for sequence_id, prompt in enumerate(prompts)]
        while active_inputs := {
            sequence_id: (len(prompts[sequence_id]) + len(completion) - 1, completion[-1:])
            for sequence_id, completion in enumerate(completions)
            if len(completion) < self._max_new_tokens and completion[-1] not in self._trial_inputs["stop_ids"]
        }:
            for sequence_id, token_id in zip(active_inputs, self._decode_step(active_inputs), strict=True):
                completions[sequence_id].append(token_id)
        return completions

    def _decode_step(self, inputs_by_sequence):
        """Returns each sequence's next token. `inputs_by_sequence` maps ids to (start position, token ids)."""
        batch = self._llama_batch
        batch.n_tokens = 0
        logit_indices = []
        for sequence_id, (start_position, token_ids) in inputs_by_sequence.items():
            for position, token_id in enumerate(token_ids, start_position):
                token_index = batch.n_tokens
                batch.token[token_index] = token_id
                batch.pos[token_index] = position
                batch.logits[token_index] = False
                batch.n_seq_id[token_index] = 1
                batch.seq_id[token_index][0] = sequence_id
                batch.n_tokens += 1
            batch.logits[token_index] = True
            logit_indices.append(token_index)
        if status_code := llama_cpp.llama_decode(self._llama_context, batch):
            raise RuntimeError(f"llama_decode returned status {status_code}")
        logit_pointers = (
            llama_cpp.llama_get_logits_ith(self._llama_context, logit_index) for logit_index in logit_indices
        )
        return [int(np.ctypeslib.as_array(pointer, (self._llama.n_vocab(),)).argmax()) for pointer in logit_pointers]


def create_runner(job, *, trial_inputs, batch_size):
    """Returns the runner of a generation job."""
    return GenerationRunner(job, trial_inputs, batch_size)
