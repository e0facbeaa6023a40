"""Texts and chats as tokens, and tokens as text."""
