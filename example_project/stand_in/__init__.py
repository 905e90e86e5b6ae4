"""A local stand-in for the OpenAI Batch API, which keeps count of how it is treated."""
