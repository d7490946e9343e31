"""The learned judge: evidence selection, features from an encoder and exact checks, and a logistic head."""
