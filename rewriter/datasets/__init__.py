"""The user's text, from files as people save them to rows of token ids."""
