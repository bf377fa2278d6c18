"""Fast array operations that know nothing of federated learning.

Images here are `[height, width, channels, batch]`. With the batch last, every step of a
convolution is a plain matrix product or a copy of whole rows.
"""
