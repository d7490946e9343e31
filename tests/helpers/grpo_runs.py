"""The inputs of a short GRPO run on a tiny model."""

from tests.helpers.jsonl_files import write_jsonl

QUESTION_ROWS = [
    {
        "context": f"The ferry number {row_index} was built in 195{row_index}. "
        + "Its crew lives in a village beyond the northern cliffs, far from any road. " * (1 + row_index),
        "query": "When was the ferry built?",
    }
    for row_index in range(6)
]
# A random model earns no grounding reward, so the tests use one that varies between its samples.
REWARD_SOURCE = """
def reward(rollouts):
    return [sum(map(ord, rollout.response)) % 7 for rollout in rollouts]
"""


def write_grpo_inputs(output_directory, reward_source=REWARD_SOURCE):
    """Writes prompts and a reward file, and returns the settings that select them."""
    reward_path = output_directory / "checksum.py"
    reward_path.write_text(reward_source)
    return {
        "data.reference": write_jsonl(output_directory / "questions.jsonl", QUESTION_ROWS),
        "grpo.rewards": str(reward_path),
        "grpo.samples": 3,
        "train.batch_size": 2,
    }
