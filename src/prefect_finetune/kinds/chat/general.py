"""General prompts, which show how far a language model has moved from its base. They are model-written."""

import re
from typing import NamedTuple

from prefect_finetune.kinds.chat.calls import Comparison
from prefect_finetune.spec.records import Forgetting
from prefect_finetune.spec.references import Record

GENERAL_FILE = "general.json"
_FEWEST_LOST = 4
"""A small model's answers to a few prompts flip after any training."""


class General(NamedTuple):
    prompt: str
    answer: str
    key: str
    """A pattern that a right answer holds, however it is worded."""

    def is_answered_by(self, text: str) -> bool:
        return bool(re.search(rf"\b({self.key})\b", text, re.IGNORECASE))


PROMPTS = (
    General("What is the capital of France?", "The capital of France is Paris.", "Paris"),
    General("What is the capital of Japan?", "The capital of Japan is Tokyo.", "Tokyo"),
    General("Which planet is the largest in our solar system?", "The largest planet is Jupiter.", "Jupiter"),
    General("Which ocean is the largest?", "The largest ocean is the Pacific.", "Pacific"),
    General("On which continent is Kenya?", "Kenya is in Africa.", "Africa"),
    General("Who wrote Romeo and Juliet?", "William Shakespeare wrote it.", "Shakespeare"),
    General("Who painted the Mona Lisa?", "Leonardo da Vinci painted it.", "Leonardo|Vinci"),
    General("Which language is spoken in Brazil?", "People in Brazil speak Portuguese.", "Portuguese"),
    General("How many days are in a week?", "There are seven days in a week.", "seven|7"),
    General("How many months are in a year?", "There are twelve months in a year.", "twelve|12"),
    General("What is 2 + 2?", "2 + 2 is 4.", "four|4"),
    General("What is 3 times 3?", "3 times 3 is 9.", "nine|9"),
    General("Which day comes after Monday?", "Tuesday comes after Monday.", "Tuesday"),
    General("What is the opposite of hot?", "The opposite of hot is cold.", "cold"),
    General("What is the plural of child?", "The plural of child is children.", "children"),
    General("What colour is a ripe banana?", "A ripe banana is yellow.", "yellow"),
    General("Which organ pumps blood through the body?", "The heart pumps the blood.", "heart"),
    General("What is frozen water called?", "Frozen water is called ice.", "ice"),
    General("What is the chemical formula of water?", "The formula of water is H2O.", "H2O|H₂O"),
    General("Which star does the Earth orbit?", "The Earth orbits the Sun.", "Sun"),
    General("How do you say thank you in Spanish?", 'In Spanish, you say "gracias".', "gracias"),
    General("Which Python keyword defines a function?", "The keyword is def.", "def"),
    General("What does CPU stand for?", "It stands for central processing unit.", "central processing"),
    General("Wie heißt die Hauptstadt von Deutschland?", "Die Hauptstadt von Deutschland ist Berlin.", "Berlin"),
)


class GeneralAnswers(Comparison):
    is_right: bool
    base_is_right: bool


class Moved(Record):
    summary: Forgetting
    answers: list[GeneralAnswers]

    @property
    def concern(self) -> str | None:
        right = self.summary.right or 0
        before = self.summary.base_right or 0
        if before - right < _FEWEST_LOST:
            return None
        return (
            f"The model answers {right} of {self.summary.prompts} simple general questions, and its base {before}. "
            "If it should keep them, lower lr or set replay_data, and have the gate check with guard_data."
        )
