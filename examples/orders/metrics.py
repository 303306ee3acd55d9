def exact_match(predictions, references):
    right = [prediction.strip() == reference for prediction, reference in zip(predictions, references, strict=True)]
    return {"exact_match": sum(right) / len(right)}
