import numpy as np
import pytest

from jaxsyn.errors import UserError
from jaxsyn.inference import encoder_lora
from jaxsyn.inference.encoder import load_encoder
from tests.helpers.tiny_encoders import DEBERTA_V3_CONFIG, compute_hf_logits, sample_token_ids, save_tiny_encoder


def test_merged_concatenation_matches_both_updates_of_the_last_layer_in_transformers(tmp_path):
    import torch

    hf_model = save_tiny_encoder(tmp_path, DEBERTA_V3_CONFIG)
    rng = np.random.default_rng(0)
    loras = []
    for rank in (2, 3):
        lora_a, lora_b = (np.float32(rng.normal(0, 0.3, shape)) for shape in [(1, rank, 16), (1, 16, rank)])
        loras.append({"layers/k_proj/lora_A": lora_a, "layers/k_proj/lora_B": lora_b})
        hf_model.deberta.encoder.layer[-1].attention.self.key_proj.weight.data += torch.tensor(lora_b[0] @ lora_a[0])
    encoder = load_encoder(str(tmp_path), "sequence", dtype="float32")
    merged_encoder = encoder_lora.merge_lora(encoder, encoder_lora.concatenate_loras(*loras))
    [token_ids] = sample_token_ids([20])
    expected_logits = compute_hf_logits(hf_model, token_ids).detach().numpy()
    np.testing.assert_allclose(merged_encoder.classify_sequences([token_ids])[0], expected_logits, atol=1e-4)


def test_damaged_file_is_refused(tmp_path):
    (tmp_path / "lora.safetensors").write_text("text")
    with pytest.raises(UserError, match="is damaged"):
        encoder_lora.read_lora(tmp_path / "lora.safetensors")
