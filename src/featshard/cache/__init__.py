"""Which arrays exist already, and what else an output remembers between runs."""
