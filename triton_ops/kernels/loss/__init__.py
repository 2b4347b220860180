"""Cross entropy and the negative log-likelihood, forward and backward."""
