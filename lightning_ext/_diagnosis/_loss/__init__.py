"""Say why a loss does not fall although gradients flow."""
