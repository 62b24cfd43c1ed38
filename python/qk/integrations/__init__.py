"""Callbacks for training libraries, which only these modules import. See docs/guides/trainers.md."""
