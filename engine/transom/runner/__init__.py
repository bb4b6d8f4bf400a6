"""From a step to tensors, through the model, to tokens."""
