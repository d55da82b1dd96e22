"""What a team serves: a model's config, a trace of requests, and the steps that an engine makes of them."""
