"""Text for calibrating and evaluating a language model, as rows of tokens of equal length.

`own_text.py` samples text from the model itself, `user_text.py` reads the user's files and data sets, and
`mix.py` divides the calibration rows between the two.
"""
