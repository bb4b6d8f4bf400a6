"""From a planned step to tensors, through the model, to tokens."""
