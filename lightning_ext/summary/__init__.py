"""The summary layer."""
