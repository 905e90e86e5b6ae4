"""Sends JSONL files through the OpenAI Batch API: upload, submit, poll and download."""
