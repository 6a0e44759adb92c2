"""A reward that a tiny random model can earn some of from its first step."""


def letters(inputs, references, outputs):
    pairs = zip(references, outputs, strict=True)
    return [sum(reference.count(each) for each in output[:8]) / len(reference) for reference, output in pairs]
