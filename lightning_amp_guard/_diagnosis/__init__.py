"""Why a step fails, how far it lies from fp32, and the cheapest repair."""
