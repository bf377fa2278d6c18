"""Looking for a backdoor in a trained model."""
