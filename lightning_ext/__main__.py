"""``python -m lightning_ext``."""

from lightning_ext.cli import main

if __name__ == "__main__":
    main()
