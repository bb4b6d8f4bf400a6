"""The families of model: how each is described, how it computes, and all else that sets it apart. No torch."""
