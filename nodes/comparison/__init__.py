"""The result of comparing two models, as figures and as a picture."""
