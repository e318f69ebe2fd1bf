"""Text to calibrate and to measure a language model on: the model's own, and the user's."""
