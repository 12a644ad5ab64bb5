"""A generated corpus whose clusters, order and topics are known by construction."""

import random

STEPS = {
    "tea": "kettle water stove cup leaves milk spoon biscuit",
    "garden": "gate shed spade soil seeds hose fence bench",
    "voyage": "ticket harbour gangway cabin anchor island lighthouse pier",
}
_FORMS = ("Ana went to the {}.", "Ana saw the {}.", "Ana reached the {} then.", "Here was the {}.")

LEARNS = (
    "data.held_out=4",
    "skipgram={steps: 150, width: 16, batch_size: 64}",
    "story={max_events: 12, choices: 1}",
    "ddpg={steps: 60, episodes: 32, hidden: 48, batch_size: 64, updates_per_step: 0.4}",
    "ddpg={actor_learning_rate: 0.001, critic_learning_rate: 0.003, tau: 0.03}",
    "ddpg.noise_half_life=10",
    "reward={theme: 6, aim: 0}",
    "logging.validations=1",
)
"""Overrides under which a run on this corpus learns within seconds."""


def step_of(sentence):
    """Returns the sentence's topic, and the index of its step in that topic's script."""
    (match,) = (
        (topic, index)
        for topic, steps in STEPS.items()
        for index, step in enumerate(steps.split())
        if f" {step}" in sentence
    )
    return match


def write_scripts(folder, stories=30):
    rng = random.Random(0)
    for topic, steps in STEPS.items():
        scripts = [
            [rng.choice(_FORMS).format(step) for step in steps.split() if rng.random() < 0.85]
            for _ in range(stories)
        ]
        lines = ("".join(f"{n} {text}\n" for n, text in enumerate(story)) for story in scripts)
        (folder / f"{topic}.story").write_text("###\n".join(lines) + "###")
        clusters = (
            f"@ {step}\n" + "".join(f"7 {form.format(step)}\n" for form in _FORMS) + "###\n"
            for step in steps.split()
        )
        (folder / f"{topic}.gold").write_text("".join(clusters))
    return folder
