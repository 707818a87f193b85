"""Conversations: rendering them with a chat template, and finding the tokens to score."""
