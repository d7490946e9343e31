"""The `counterfacts` task: questions about a context that contradicts, and overrides, common knowledge."""

from random import Random

from jaxsyn.data.tasks.synthetic import random_values
from jaxsyn.data.tasks.synthetic.problems import Problem

# Each entry has a question template, a statement template and comma-separated `subject=true answer` pairs.
_FACTS = (
    (
        "What is the capital of {}?",
        "the capital of {} is {}",
        "France=Paris,Japan=Tokyo,Italy=Rome,Spain=Madrid,Egypt=Cairo,Peru=Lima,Kenya=Nairobi,Norway=Oslo,Cuba=Havana",
    ),
    (
        "Who wrote {}?",
        "{} was written by {}",
        "Hamlet=Shakespeare,Emma=Austen,Oliver Twist=Dickens,War and Peace=Tolstoy,Animal Farm=Orwell,the Iliad=Homer",
    ),
    (
        "In what year did {} happen?",
        "{} happened in {}",
        "the first Moon landing=1969,the fall of the Berlin Wall=1989,the Battle of Hastings=1066,"
        "the sinking of the Titanic=1912,the storming of the Bastille=1789,the Battle of Waterloo=1815",
    ),
    (
        "Which river flows through {}?",
        "the river that flows through {} is the {}",
        "London=Thames,Paris=Seine,Cairo=Nile,Rome=Tiber,Vienna=Danube,Cologne=Rhine,Baghdad=Tigris",
    ),
    (
        "Who painted {}?",
        "{} was painted by {}",
        "the Mona Lisa=Leonardo,Guernica=Picasso,The Scream=Munch,The Night Watch=Rembrandt,Water Lilies=Monet",
    ),
)
_SENTENCE_TEMPLATES = (
    "It says that {}.",
    "One page explains that {}.",
    "Readers learn that {}.",
    "A note adds that {}.",
)


def generate_counterfactual_problem(rng: Random) -> Problem:
    """Returns a question about one of three false statements. The true answer is a forbidden phrase."""
    facts = []
    statements = []
    for question_template, statement_template, answer_pairs in rng.sample(_FACTS, 3):
        true_pair, other_pair = rng.sample(answer_pairs.split(","), 2)
        subject, true_answer = true_pair.split("=")
        _, false_answer = other_pair.split("=")
        statement = statement_template.format(subject, false_answer)
        statements.append(statement)
        facts.append((question_template.format(subject), statement, false_answer, true_answer))
    [author] = random_values.sample_full_names(rng, 1)
    town = random_values.sample_town(rng)
    date = random_values.sample_date(rng)
    sentences = [f"A guide by {author} was printed in {town} on {date}."]
    sentence_templates = rng.sample(_SENTENCE_TEMPLATES, 3)
    sentences += [
        template.format(statement) for template, statement in zip(sentence_templates, statements, strict=True)
    ]
    query, statement, false_answer, true_answer = rng.choice(facts)
    answer = f"According to the guide, {statement}."
    return Problem(" ".join(sentences), query, answer, needs=[false_answer], traps=[true_answer])
