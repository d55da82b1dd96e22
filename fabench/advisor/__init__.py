"""`fabench advise`: the suite for a model and its traffic, and what a run of it recommends. Never imports torch."""
