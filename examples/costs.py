"""A metric of your own, for `-p metrics=costs:routing_error`."""


def routing_error(inputs: list[str], references: list[str], outputs: list[str]) -> list[int]:
    """A misrouted ticket costs 1, and a misrouted billing ticket 5."""
    pairs = zip(references, outputs, strict=True)
    return [0 if output == wanted else 5 if wanted == "billing" else 1 for wanted, output in pairs]
