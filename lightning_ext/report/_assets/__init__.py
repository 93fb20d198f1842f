"""The templates, styles and scripts that both pages are made of."""
